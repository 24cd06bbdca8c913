file(GLOB sources CONFIGURE_DEPENDS *.cpp)
target_sources(tilefold PRIVATE ${sources})

tilefold_add_microkernels(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  tilefold_add_microkernels(avx2 -mavx2)
  tilefold_add_microkernels(avx512_vnni -mavx512f -mavx512bw -mavx512dq -mavx512vl -mavx512vnni)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  tilefold_add_microkernels(neon)
  # GCC's first scheduling pass hoists so many loads that the sums spill.
  tilefold_add_microkernels(neon_dot -march=armv8.2-a+dotprod $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()
