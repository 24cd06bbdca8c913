find_package(nlohmann_json REQUIRED)
find_package(fmt REQUIRED)

add_executable(tilefold_calibrate main.cpp candidates.cpp measure.cpp fit.cpp)
target_link_libraries(tilefold_calibrate PRIVATE tilefold_suite nlohmann_json::nlohmann_json fmt::fmt-header-only)
