# The installed library, with its CMake package and its pkg-config file. The installed tree can be moved.
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/tilefold)
install(TARGETS ${public_library} EXPORT tilefold-targets)
install(DIRECTORY include/tilefold TYPE INCLUDE)
install(EXPORT tilefold-targets NAMESPACE tilefold:: DESTINATION ${package_dir})
write_basic_package_version_file(tilefold-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/tilefold-config.cmake ${PROJECT_BINARY_DIR}/tilefold-config-version.cmake
        DESTINATION ${package_dir})

file(RELATIVE_PATH to_headers ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_FULL_INCLUDEDIR})
if(NOT BUILD_SHARED_LIBS)
  # A C compiler links none of these by itself.
  set(runtime ${CMAKE_CXX_IMPLICIT_LINK_LIBRARIES})
  list(FILTER runtime INCLUDE REGEX "^(stdc\\+\\+|c\\+\\+|m)$")
  foreach(library IN LISTS runtime)
    target_link_libraries(tilefold INTERFACE $<INSTALL_INTERFACE:$<$<LINK_LANGUAGE:C>:${library}>>)
    string(APPEND static_needs " -l${library}")
  endforeach()
  string(APPEND static_needs " -pthread")
  if(CMAKE_DL_LIBS)
    string(APPEND static_needs " -l${CMAKE_DL_LIBS}")
  endif()
endif()
configure_file(cmake/tilefold.pc.in tilefold.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/tilefold.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
