find_package(fmt REQUIRED)

add_executable(tilefold_calibrate main.cpp candidates.cpp cpu.cpp measure.cpp model.cpp)
target_link_libraries(tilefold_calibrate PRIVATE tilefold_suite fmt::fmt-header-only)
