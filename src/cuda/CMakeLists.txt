# The device sources are embedded as text, for NVRTC to compile at run time. The headers named here serve both sides.
file(GLOB_RECURSE kernels CONFIGURE_DEPENDS *.cu *.cuh *arguments.hpp formats.hpp)
list(APPEND kernels ${PROJECT_SOURCE_DIR}/src/core/norm/data.hpp)
set(embedded ${CMAKE_CURRENT_BINARY_DIR}/embedded_sources.cpp)
add_custom_command(OUTPUT ${embedded}
  COMMAND ${CMAKE_COMMAND} -DROOT=${PROJECT_SOURCE_DIR}/src "-DFILES=${kernels}" -DOUTPUT=${embedded}
          -P ${CMAKE_CURRENT_SOURCE_DIR}/embed.cmake
  DEPENDS ${kernels} embed.cmake VERBATIM)
set_source_files_properties(${embedded} TARGET_DIRECTORY tilefold PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
add_custom_target(tilefold_embed DEPENDS ${embedded})
add_dependencies(tilefold tilefold_embed)

file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
target_sources(tilefold PRIVATE ${sources} ${embedded})
