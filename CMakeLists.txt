cmake_minimum_required(VERSION 3.22)
project(tilefold VERSION 0.1.0 LANGUAGES CXX)

option(TILEFOLD_BUILD_CLI "Build the tilefold command (needs CLI11, nlohmann-json and fmt)" OFF)
option(TILEFOLD_BUILD_PYTHON "Build the Python module (needs nanobind)" OFF)
option(TILEFOLD_BUILD_TESTS "Build the C++ tests (needs GoogleTest)" OFF)
include(CMakeDependentOption)
cmake_dependent_option(TILEFOLD_INSTALL "Install the C++ library and its package files" ${PROJECT_IS_TOP_LEVEL}
                       "NOT SKBUILD" OFF)
option(TILEFOLD_WARNINGS_AS_ERRORS "Fail the build on a compiler warning" OFF)
option(TILEFOLD_BUILD_FUZZERS "Build the libFuzzer targets (needs TILEFOLD_SANITIZE and nlohmann-json)" OFF)
set(TILEFOLD_SANITIZE "" CACHE STRING "Clang's sanitizers to build with: address,undefined or thread")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
add_compile_options(-Wall -Wextra $<$<BOOL:${TILEFOLD_WARNINGS_AS_ERRORS}>:-Werror>)
if(TILEFOLD_SANITIZE)
  add_compile_options(-fsanitize=${TILEFOLD_SANITIZE} -fno-sanitize-recover=all -gline-tables-only
                      $<$<BOOL:${TILEFOLD_BUILD_FUZZERS}>:-fsanitize=fuzzer-no-link>
                      "SHELL:-mllvm -asan-instrumentation-with-call-threshold=500")
  add_link_options(-fsanitize=${TILEFOLD_SANITIZE})
endif()

include(GNUInstallDirs)
find_package(Threads REQUIRED)

add_library(tilefold)
add_library(tilefold::tilefold ALIAS tilefold)
set_target_properties(tilefold PROPERTIES VERSION ${PROJECT_VERSION}
                                          SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
target_compile_features(tilefold PUBLIC cxx_std_20)
target_include_directories(tilefold
  PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>
  PRIVATE src)
target_link_libraries(tilefold PRIVATE Threads::Threads ${CMAKE_DL_LIBS})
file(GLOB sources CONFIGURE_DEPENDS src/core/*.cpp src/plan/*.cpp src/layout/*.cpp src/reference/*.cpp
     src/operators/*.cpp)
target_sources(tilefold PRIVATE ${sources})
add_subdirectory(src/cpu)
add_subdirectory(src/cuda)

# The library with its private headers, for the tests, the command line and the bindings.
add_library(tilefold_internal INTERFACE)
target_include_directories(tilefold_internal INTERFACE src)
target_link_libraries(tilefold_internal INTERFACE tilefold)

if(TILEFOLD_INSTALL)
  include(cmake/install.cmake)
endif()
if(TILEFOLD_BUILD_CLI)
  add_subdirectory(cli)
  add_subdirectory(bench/calibrate)
endif()
if(TILEFOLD_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(TILEFOLD_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(TILEFOLD_BUILD_FUZZERS)
  add_subdirectory(tests/fuzz)
endif()
if(TILEFOLD_SANITIZE)
  include(cmake/sanitizers.cmake)
endif()
