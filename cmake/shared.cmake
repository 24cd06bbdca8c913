# The shared library: the static one's objects behind a list of exports. The command, the tests and the Python module
# use private parts too, and so always link the static one.
file(CONFIGURE OUTPUT nothing.cpp CONTENT "")
add_library(tilefold_shared SHARED EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/nothing.cpp)
set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
set_target_properties(tilefold_shared PROPERTIES OUTPUT_NAME tilefold EXPORT_NAME tilefold VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR} LINK_DEPENDS ${exports})
target_link_libraries(tilefold_shared PRIVATE -Wl,--whole-archive tilefold -Wl,--no-whole-archive)
# The pool's threads and the handlers of fork() run its code until the process ends, so dlclose() must leave it.
target_link_options(tilefold_shared PRIVATE "LINKER:--version-script=${exports}" LINKER:-z,nodelete)
