if(TILEFOLD_WINDOWS_PYTHON)
  include(../cmake/windows-python.cmake)
else()
  find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
endif()
if(NOT nanobind_ROOT AND NOT nanobind_DIR)
  execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
    OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
endif()
find_package(nanobind CONFIG REQUIRED)

# The stable ABI counts only in a wheel for Python 3.12 or later. Without NOMINSIZE, the hot paths would be built for size.
file(GLOB_RECURSE native CONFIGURE_DEPENDS native/*.cpp)
nanobind_add_module(tilefold_python STABLE_ABI NB_STATIC NOMINSIZE NB_SUPPRESS_WARNINGS ${native})
target_link_libraries(tilefold_python PRIVATE tilefold_internal ${CMAKE_DL_LIBS})
if(NOT WIN32)
  # The module's copy of the library must not meet another one in the same process.
  target_link_options(tilefold_python PRIVATE LINKER:--exclude-libs,ALL)
endif()
target_compile_definitions(tilefold_python PRIVATE TILEFOLD_PYTHON_VERSION="${PROJECT_VERSION}")
set(package ${CMAKE_CURRENT_BINARY_DIR}/tilefold)
set_target_properties(tilefold_python PROPERTIES OUTPUT_NAME _core LIBRARY_OUTPUT_DIRECTORY ${package})
install(TARGETS tilefold_python LIBRARY DESTINATION tilefold COMPONENT python EXCLUDE_FROM_ALL)
if(SKBUILD AND TILEFOLD_BUILD_CLI)
  add_dependencies(tilefold_python tilefold_cli)
  install(TARGETS tilefold_cli RUNTIME DESTINATION tilefold/bin COMPONENT python EXCLUDE_FROM_ALL)
endif()

# The package is copied beside the extension, so that PYTHONPATH=<build>/python works without installing.
file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}/tilefold
  tilefold/*.py tilefold/*.pyi tilefold/py.typed)
foreach(file IN LISTS files)
  add_custom_command(OUTPUT ${package}/${file}
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/tilefold/${file} ${package}/${file}
    DEPENDS tilefold/${file} VERBATIM)
  list(APPEND copies ${package}/${file})
endforeach()
add_custom_target(tilefold_python_files DEPENDS ${copies})
add_dependencies(tilefold_python tilefold_python_files)
