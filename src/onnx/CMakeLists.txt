# The plugin for ONNX Runtime. It links none of that, and shows only the functions that provider.cpp exports.
file(GLOB_RECURSE sources CONFIGURE_DEPENDS *.cpp)
add_library(tilefold_onnx MODULE ${sources})
target_link_libraries(tilefold_onnx PRIVATE tilefold_internal)
target_compile_definitions(tilefold_onnx PRIVATE TILEFOLD_ONNX_VERSION="${PROJECT_VERSION}")
set_target_properties(tilefold_onnx PROPERTIES CXX_VISIBILITY_PRESET hidden VISIBILITY_INLINES_HIDDEN ON PREFIX lib
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/python/tilefold/onnx)
if(NOT WIN32)
  # Threads run its destructors when they end, so it must outlast dlclose().
  target_link_options(tilefold_onnx PRIVATE LINKER:--exclude-libs,ALL LINKER:-z,nodelete)
endif()
install(TARGETS tilefold_onnx LIBRARY DESTINATION tilefold/onnx COMPONENT python EXCLUDE_FROM_ALL)
if(TILEFOLD_INSTALL)
  install(TARGETS tilefold_onnx LIBRARY DESTINATION ${CMAKE_INSTALL_LIBDIR})
endif()
