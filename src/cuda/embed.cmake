# Writes OUTPUT, a C++ file that holds the text of each of FILES, named by its path below ROOT, and a digest of them all.
foreach(path IN LISTS FILES)
  file(RELATIVE_PATH name ${ROOT} ${path})
  file(READ ${path} text)
  string(APPEND entries "{\"${name}\", R\"source(${text})source\"},\n")
endforeach()
string(SHA256 digest "${entries}")
file(WRITE ${OUTPUT} "#include \"cuda/runtime/sources.hpp\"
namespace tilefold::cuda {
static constexpr Source kSources[] = {${entries}};
std::span<const Source> embedded_sources() { return kSources; }
const char* sources_digest() { return \"${digest}\"; }
}
")
