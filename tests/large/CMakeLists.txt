# CTest runs the quick tier only. `make test-large` runs the other.
file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(tilefold_large_tests ${sources} ../support/cases.cpp)
set_target_properties(tilefold_large_tests PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_include_directories(tilefold_large_tests PRIVATE ..)
target_compile_definitions(tilefold_large_tests PRIVATE TILEFOLD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
target_compile_options(tilefold_large_tests PRIVATE -O0)
target_link_libraries(tilefold_large_tests PRIVATE tilefold_suite GTest::gtest_main)
add_test(NAME Limits.QuickTier COMMAND tilefold_large_tests --gtest_filter=*Quick.* --gtest_brief=1)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  # Some int8 algorithms serve only instruction sets without a dot product of bytes.
  add_test(NAME Limits.QuickTierInInt8OnAvx2
           COMMAND tilefold_large_tests --gtest_filter=CpuQuick.*int8*:CpuQuick.*every_algorithm --gtest_brief=1)
  set_tests_properties(Limits.QuickTierInInt8OnAvx2 PROPERTIES ENVIRONMENT TILEFOLD_ISA=avx2)
endif()
