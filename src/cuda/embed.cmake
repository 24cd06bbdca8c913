# Writes OUTPUT, a C++ file that holds the text of each file in FOLDER and a digest of them all.
file(GLOB names RELATIVE ${FOLDER} ${FOLDER}/*)
foreach(name IN LISTS names)
  file(READ ${FOLDER}/${name} text)
  string(APPEND entries "{\"${name}\", R\"source(${text})source\"},\n")
endforeach()
string(SHA256 digest "${entries}")
file(WRITE ${OUTPUT} "#include \"cuda/sources.hpp\"
namespace tilefold::cuda {
static constexpr Source kSources[] = {${entries}};
std::span<const Source> embedded_sources() { return kSources; }
const char* sources_digest() { return \"${digest}\"; }
}
")
