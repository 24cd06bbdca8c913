# Shared precompiled headers, for builds that exist only to be tested: parsing is most of their cost. The usual build has
# none, since clang-tidy cannot read GCC's. Included after the targets are defined.

# Sources with flags of their own, such as an instruction set, cannot use the shared headers. They get `own_flags` too.
function(tilefold_precompile target own_flags)
  get_target_property(sources ${target} SOURCES)
  get_target_property(folder ${target} SOURCE_DIR)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${folder})
    get_source_file_property(options ${source} TARGET_DIRECTORY ${target} COMPILE_OPTIONS)
    if(options)
      list(APPEND options ${own_flags})
      set_source_files_properties(${source} TARGET_DIRECTORY ${target}
                                  PROPERTIES COMPILE_OPTIONS "${options}" SKIP_PRECOMPILE_HEADERS ON)
    endif()
  endforeach()
  target_precompile_headers(${target} PRIVATE <algorithm> <atomic> <filesystem> <map> <mutex> <random> <thread>
                            ${PROJECT_SOURCE_DIR}/src/plan/algorithm.hpp ${ARGN})
endfunction()

function(tilefold_precompile_all own_flags)
  tilefold_precompile(tilefold "${own_flags}")
  if(TARGET tilefold_tests)
    tilefold_precompile(tilefold_tests "${own_flags}" <gtest/gtest.h>)
  endif()
endfunction()
