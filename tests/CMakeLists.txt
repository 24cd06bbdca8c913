find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS support/*.cpp core/*.cpp plan/*.cpp reference/*.cpp cpu/*.cpp cuda/*.cpp
     operators/*.cpp)
add_executable(tilefold_tests ${sources})
target_include_directories(tilefold_tests PRIVATE .)
target_compile_options(tilefold_tests PRIVATE -O1)
target_link_libraries(tilefold_tests PRIVATE tilefold_internal GTest::gtest_main)

# Where cuda.h is installed, a test holds the library's own driver declarations against it.
if(NOT CMAKE_CROSSCOMPILING)
  find_package(CUDAToolkit QUIET)
endif()
if(CUDAToolkit_FOUND)
  target_include_directories(tilefold_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

gtest_discover_tests(tilefold_tests DISCOVERY_MODE PRE_TEST)
