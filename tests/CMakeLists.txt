set(TILEFOLD_GOOGLETEST_SOURCE "" CACHE PATH "Build GoogleTest from this folder, as a cross-compilation must")
if(TILEFOLD_GOOGLETEST_SOURCE)
  set(gtest ${TILEFOLD_GOOGLETEST_SOURCE}/googletest)
  add_library(gtest_main STATIC ${gtest}/src/gtest-all.cc ${gtest}/src/gtest_main.cc)
  target_include_directories(gtest_main SYSTEM PUBLIC ${gtest}/include PRIVATE ${gtest})
  target_compile_options(gtest_main PRIVATE -O0 -w)
  set_target_properties(gtest_main PROPERTIES UNITY_BUILD OFF)  # a program may bring its own main
  target_link_libraries(gtest_main PUBLIC Threads::Threads)
  add_library(GTest::gtest_main ALIAS gtest_main)
else()
  find_package(GTest REQUIRED)
endif()
include(GoogleTest)

file(GLOB sources CONFIGURE_DEPENDS support/*.cpp core/*.cpp plan/*.cpp graph/*.cpp reference/*.cpp cpu/*.cpp cuda/*.cpp
     cpu/*/*_test.cpp layout/*.cpp operators/*.cpp measure/*.cpp c/*.cpp)
if(TILEFOLD_SANITIZE STREQUAL "thread")
  list(FILTER sources INCLUDE REGEX "/tests/(support/[a-z_]+|[a-z]+/(threads|pool|layer|kernel_cache)_test)\\.cpp$")
endif()
add_executable(tilefold_tests ${sources})
target_include_directories(tilefold_tests PRIVATE .)
target_compile_definitions(tilefold_tests PRIVATE TILEFOLD_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
if((CMAKE_CROSSCOMPILING AND NOT WIN32) OR TILEFOLD_SANITIZE)
  set(emulated ON)
  target_compile_definitions(tilefold_tests PRIVATE TILEFOLD_EMULATED)  # property tests may then try fewer seeds
endif()
if(NOT TILEFOLD_SANITIZE AND NOT CMAKE_BUILD_TYPE STREQUAL "Check")
  target_compile_options(tilefold_tests PRIVATE -O1)
endif()
target_link_libraries(tilefold_tests PRIVATE tilefold_internal GTest::gtest_main)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$" AND NOT TILEFOLD_SANITIZE STREQUAL "thread")
  target_sources(tilefold_tests PRIVATE cpu/int8/evex_twin.cpp cpu/matrix/model.cpp)
  set_source_files_properties(cpu/int8/evex_twin.cpp PROPERTIES COMPILE_OPTIONS "${gnu}-ffp-contract=off;-mavx2")
  set_source_files_properties(cpu/matrix/model.cpp PROPERTIES
                              COMPILE_OPTIONS "${gnu}-ffp-contract=off;-mavx512f;-mavx512bw;-mavx512dq;-mavx512vl")
endif()

# Where cuda.h is installed, a test holds the library's own driver declarations against it.
if(NOT CMAKE_CROSSCOMPILING)
  find_package(CUDAToolkit QUIET)
endif()
if(CUDAToolkit_FOUND)
  target_include_directories(tilefold_tests SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS})
endif()

gtest_discover_tests(tilefold_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES)

# These start processes, cap their memory or take long, which suits neither qemu-user nor a sanitizer.
if(NOT emulated)
  if(TILEFOLD_BUILD_CLI)
    add_subdirectory(large)  # which reads a suite
  endif()
  add_subdirectory(fake_driver)
  target_sources(tilefold_tests PRIVATE faults/process_test.cpp)
  add_dependencies(tilefold_tests fake_driver)
endif()

if(TILEFOLD_BUILD_CLI)
  find_package(nlohmann_json REQUIRED)
  file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
  target_sources(tilefold_tests PRIVATE ${cli_sources})
  set_source_files_properties(${cli_sources} PROPERTIES COMPILE_OPTIONS -O0
                              COMPILE_DEFINITIONS TILEFOLD_COMMAND="$<TARGET_FILE:tilefold_cli>")
  target_link_libraries(tilefold_tests PRIVATE tilefold_suite nlohmann_json::nlohmann_json)
  add_dependencies(tilefold_tests tilefold_cli)
endif()

if(WIN32)
  enable_language(C)
  add_executable(tilefold_c_example ../examples/c/upsample.c)
  set_target_properties(tilefold_c_example PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
  target_link_libraries(tilefold_c_example PRIVATE tilefold_shared)
  add_test(NAME Package.TheCExampleRunsOnTheDll COMMAND tilefold_c_example)
elseif(TILEFOLD_INSTALL AND NOT emulated)
  add_dependencies(tilefold_tests tilefold_shared)
  add_test(NAME Package.TheSharedLibraryExportsOnlyThePublicApi
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/exports_test.sh ${PROJECT_SOURCE_DIR}/include/tilefold
                   $<TARGET_FILE:tilefold> $<TARGET_FILE:tilefold_shared>)
  add_test(NAME Package.BuildsTheExampleAgainstTheInstalledTree
           COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/package/installed_test.sh ${CMAKE_COMMAND} ${PROJECT_BINARY_DIR}
                   ${PROJECT_SOURCE_DIR}/examples ${CMAKE_CXX_COMPILER} "${CMAKE_CXX_FLAGS}")
endif()
