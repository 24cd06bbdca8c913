find_package(CLI11 REQUIRED)
find_package(nlohmann_json REQUIRED)
find_package(fmt REQUIRED)

# Nothing here is timed, and these libraries are slow to optimise.
add_compile_options(-O0)

# The reader of suites, which the calibration and the tests use too.
add_library(tilefold_suite STATIC suite.cpp layers.cpp)
target_include_directories(tilefold_suite INTERFACE .)
target_compile_options(tilefold_suite PRIVATE -O1)  # a suite may have many lines
target_link_libraries(tilefold_suite PUBLIC tilefold_internal PRIVATE nlohmann_json::nlohmann_json)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
list(FILTER sources EXCLUDE REGEX "/(suite|layers)\\.cpp$")
add_executable(tilefold_cli ${sources})
set_target_properties(tilefold_cli PROPERTIES OUTPUT_NAME tilefold RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
target_compile_definitions(tilefold_cli PRIVATE TILEFOLD_VERSION="${PROJECT_VERSION}")
# With fmt as a header, the program needs no library that the core does not.
target_link_libraries(tilefold_cli PRIVATE tilefold_suite CLI11::CLI11 nlohmann_json::nlohmann_json fmt::fmt-header-only)
if(TILEFOLD_INSTALL)
  install(TARGETS tilefold_cli)
endif()
