# Cross-compiles for x86-64 Windows with Clang and Debian's MinGW-w64 libraries, and runs the tests under Wine.
# MinGW's own compiler does not align the stack for the AVX registers that it spills.
set(CMAKE_SYSTEM_NAME Windows)
set(CMAKE_SYSTEM_PROCESSOR AMD64)
set(triple x86_64-w64-mingw32)
set(CMAKE_C_COMPILER clang)
set(CMAKE_C_COMPILER_TARGET ${triple})
set(CMAKE_CXX_COMPILER clang++)
set(CMAKE_CXX_COMPILER_TARGET ${triple})
set(CMAKE_RC_COMPILER ${triple}-windres)
set(CMAKE_STRIP ${triple}-strip CACHE FILEPATH "")
set(CMAKE_CROSSCOMPILING_EMULATOR wine)

# Clang does not find the variant of the C++ library that has threads by itself.
execute_process(COMMAND ${triple}-g++-posix -print-libgcc-file-name OUTPUT_VARIABLE libgcc COMMAND_ERROR_IS_FATAL ANY)
cmake_path(GET libgcc PARENT_PATH gcc)
set(CMAKE_CXX_FLAGS_INIT "-nostdinc++ -isystem ${gcc}/include/c++ -isystem ${gcc}/include/c++/${triple}")
# That library's headers expect the compiler to say this, as GCC does.
string(APPEND CMAKE_CXX_FLAGS_INIT " -D__GXX_TYPEINFO_EQUALITY_INLINE=0")
# The compiler's libraries are linked in, so that a program needs only DLLs that Windows has.
foreach(kind EXE SHARED MODULE)
  set(CMAKE_${kind}_LINKER_FLAGS_INIT "-fuse-ld=lld -L${gcc} -static -pthread -Wno-unused-command-line-argument")
endforeach()
# As little stack as Microsoft's linker gives a program, so that the tests show that to be enough.
string(APPEND CMAKE_EXE_LINKER_FLAGS_INIT " -Wl,--stack,1048576")

# The command's libraries are only headers, so this machine's serve. They must not hide those of Windows.
string(APPEND CMAKE_CXX_FLAGS_INIT " -idirafter /usr/include")
file(GLOB fmt_package /usr/lib/*/cmake/fmt)
list(APPEND CMAKE_PREFIX_PATH /usr ${fmt_package})
