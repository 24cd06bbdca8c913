# libFuzzer targets. `make fuzz` builds and runs them.
find_package(nlohmann_json REQUIRED)

foreach(name layer suite tuning)
  add_executable(fuzz_${name} ${name}.cpp)
  target_link_libraries(fuzz_${name} PRIVATE tilefold_internal)
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
target_sources(fuzz_suite PRIVATE ${PROJECT_SOURCE_DIR}/cli/suite.cpp)
target_include_directories(fuzz_suite PRIVATE ${PROJECT_SOURCE_DIR}/cli)
target_link_libraries(fuzz_suite PRIVATE nlohmann_json::nlohmann_json)
