# What nanobind needs to know of the Windows Python in TILEFOLD_WINDOWS_PYTHON, which FindPython cannot run to ask.
# The module is always one of the stable ABI, whose first version with all that nanobind needs is 3.12.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter)
set(Python_VERSION 3.12)
set(Python_SOSABI "")
set(Python_INCLUDE_DIRS ${TILEFOLD_WINDOWS_PYTHON}/include)
foreach(target Python::Module Python::SABIModule)
  add_library(${target} INTERFACE IMPORTED)
  target_link_libraries(${target} INTERFACE ${TILEFOLD_WINDOWS_PYTHON}/libs/python3.lib)
endforeach()
