cmake_minimum_required(VERSION 3.22)
project(upsample LANGUAGES CXX)

find_package(tilefold 0.1 REQUIRED)
add_executable(upsample upsample.cpp)
target_link_libraries(upsample PRIVATE tilefold::tilefold)
