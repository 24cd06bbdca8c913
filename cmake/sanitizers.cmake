# Instrumented builds, for Clang. They are unoptimised and share precompiled headers, since compiling is most of their
# cost. Included after the targets are defined.
if(NOT CMAKE_CXX_COMPILER_ID STREQUAL "Clang")
  message(FATAL_ERROR "TILEFOLD_SANITIZE needs Clang, but the compiler is ${CMAKE_CXX_COMPILER_ID}")
endif()

# Sources with flags of their own, such as an instruction set, cannot use the shared headers.
function(tilefold_precompile target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(folder ${target} SOURCE_DIR)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
    get_source_file_property(options ${source} TARGET_DIRECTORY ${target} COMPILE_OPTIONS)
    if(options)
      # Only the layer's planning is fuzzed, and that runs no microkernel.
      list(APPEND options -O0 $<$<BOOL:${TILEFOLD_BUILD_FUZZERS}>:-fno-sanitize=all>)
      set_source_files_properties(${source} TARGET_DIRECTORY ${target}
                                  PROPERTIES COMPILE_OPTIONS "${options}" SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
  target_precompile_headers(${target} PRIVATE <algorithm> <atomic> <filesystem> <map> <mutex> <random> <thread>
                            ${PROJECT_SOURCE_DIR}/src/plan/algorithm.hpp ${ARGN})
endfunction()

tilefold_precompile(tilefold)
if(TARGET tilefold_tests)
  tilefold_precompile(tilefold_tests <gtest/gtest.h>)
endif()
# The tests' own memory needs no watching. The library is linked first, so that its copies of inline functions win.
if(TARGET tilefold_tests AND NOT TILEFOLD_SANITIZE STREQUAL "thread")
  target_compile_options(tilefold_tests PRIVATE -fno-sanitize=all -g0)
  target_link_options(tilefold_tests PRIVATE LINKER:--whole-archive,$<TARGET_FILE:tilefold>,--no-whole-archive)
endif()
