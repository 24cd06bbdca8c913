file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/src/cpu/microkernels/")
target_sources(tilefold PRIVATE ${sources} ${PROJECT_SOURCE_DIR}/src/arch/cpu.cpp)

# One translation unit per instruction set. Products are fused only where the
# source says so: a value must not depend on which copy of a loop computed it.
function(tilefold_add_microkernels name)
  target_sources(tilefold PRIVATE microkernels/${name}.cpp)
  set(options -O2 ${gnu}-ffp-contract=off ${gnu}-fno-math-errno ${ARGN})
  if(TILEFOLD_SANITIZE OR CMAKE_BUILD_TYPE STREQUAL "Check")
    # Only a layer's planning is fuzzed, and that runs no microkernel.
    list(APPEND options -O0 $<$<BOOL:${TILEFOLD_BUILD_FUZZERS}>:-fno-sanitize=all>)
  endif()
  set_source_files_properties(microkernels/${name}.cpp TARGET_DIRECTORY tilefold PROPERTIES COMPILE_OPTIONS "${options}")
endfunction()

tilefold_add_microkernels(portable)
tilefold_add_microkernels(int8/portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  set(avx512 -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  tilefold_add_microkernels(avx2 -mavx2 -mfma -mf16c)
  tilefold_add_microkernels(avx512 ${avx512} -mfma -mf16c)
  tilefold_add_microkernels(int8/avx2 -mavx2)
  tilefold_add_microkernels(int8/avx512_vnni ${avx512} -mavx512vnni)
  tilefold_add_microkernels(matrix/x86 ${avx512})
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  tilefold_add_microkernels(neon)
  tilefold_add_microkernels(int8/neon)
  # GCC's first scheduling pass hoists so many loads that the sums spill.
  tilefold_add_microkernels(int8/neon_dot -march=armv8.2-a+dotprod $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
  tilefold_add_microkernels(matrix/neon -march=armv8.2-a+i8mm+bf16 $<$<CXX_COMPILER_ID:GNU>:-fno-schedule-insns>)
endif()
