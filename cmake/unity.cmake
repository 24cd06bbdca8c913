# Unity builds, which compile each folder as one source: parsing headers is most of the cost of a small file. So two files
# of a folder must not share a private name. The programs are always built this way, the library and the Python module
# only with CMAKE_UNITY_BUILD. CMake leaves out sources with flags of their own. Included after the targets are defined.

function(tilefold_unite_folders target)
  get_target_property(sources ${target} SOURCES)
  get_target_property(base ${target} SOURCE_DIR)
  foreach(source IN LISTS sources)
    cmake_path(ABSOLUTE_PATH source BASE_DIRECTORY ${base} NORMALIZE)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(RELATIVE_PATH folder BASE_DIRECTORY ${PROJECT_SOURCE_DIR})
    string(MAKE_C_IDENTIFIER ${folder} group)
    set_source_files_properties(${source} TARGET_DIRECTORY ${target} PROPERTIES UNITY_GROUP ${group})
  endforeach()
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP ${ARGN})
endfunction()

foreach(target tilefold tilefold_python)
  if(TARGET ${target})
    tilefold_unite_folders(${target})
  endif()
endforeach()
foreach(target tilefold_onnx tilefold_cli tilefold_calibrate tilefold_tests tilefold_large_tests)
  if(TARGET ${target})
    tilefold_unite_folders(${target} UNITY_BUILD ON)
  endif()
endforeach()
