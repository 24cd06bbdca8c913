find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(fmt REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(tilefold_cli ${sources})
set_target_properties(tilefold_cli PROPERTIES OUTPUT_NAME tilefold RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_definitions(tilefold_cli PRIVATE TILEFOLD_VERSION="${PROJECT_VERSION}")
# Nothing here is timed, and these libraries are slow to optimise.
target_compile_options(tilefold_cli PRIVATE -O0)
# With fmt as a header, the program needs no library that the core does not.
target_link_libraries(tilefold_cli PRIVATE tilefold_internal CLI11::CLI11 nlohmann_json::nlohmann_json
                                           fmt::fmt-header-only)
if(TILEFOLD_INSTALL)
  install(TARGETS tilefold_cli)
endif()
