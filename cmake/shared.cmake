# The shared library: the static one's objects behind a list of exports. The command, the tests and the Python module
# use private parts too, and so always link the static one.
file(CONFIGURE OUTPUT nothing.cpp CONTENT "")
add_library(tilefold_shared SHARED EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/nothing.cpp)
set_target_properties(tilefold_shared PROPERTIES OUTPUT_NAME tilefold EXPORT_NAME tilefold VERSION ${PROJECT_VERSION}
                      SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
if(WIN32)
  # Only the C API: the compilers of Windows do not agree on C++'s binary interface.
  set(header ${PROJECT_SOURCE_DIR}/include/tilefold/tilefold.h)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
  file(STRINGS ${header} functions REGEX "^[a-z].* tilefold_[a-z0-9_]+\\(")
  string(REGEX MATCHALL "tilefold_[a-z0-9_]+\\(" functions "${functions}")
  string(REGEX REPLACE "\\(;?" "\n" functions "${functions}")
  file(CONFIGURE OUTPUT tilefold.def CONTENT "EXPORTS\n${functions}")
  target_sources(tilefold_shared PRIVATE ${PROJECT_BINARY_DIR}/tilefold.def)
  set_target_properties(tilefold_shared PROPERTIES PREFIX "" IMPORT_SUFFIX .dll${CMAKE_STATIC_LIBRARY_SUFFIX})
  target_link_libraries(tilefold_shared PRIVATE tilefold)
else()
  set(exports ${PROJECT_SOURCE_DIR}/cmake/exports.map)
  set_target_properties(tilefold_shared PROPERTIES LINK_DEPENDS ${exports})
  target_link_libraries(tilefold_shared PRIVATE -Wl,--whole-archive tilefold -Wl,--no-whole-archive)
  # The pool's threads and the handlers of fork() run its code until the process ends, so dlclose() must leave it.
  target_link_options(tilefold_shared PRIVATE "LINKER:--version-script=${exports}" LINKER:-z,nodelete)
endif()
