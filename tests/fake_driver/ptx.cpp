#include "fake_driver/ptx.hpp"

#include <cctype>
#include <charconv>
#include <cstring>
#include <unordered_map>
#include <utility>

namespace emulator {
namespace {

using Word = std::string_view;

// Words, which may hold dots and double colons, and single marks.
std::vector<Word> split(std::string& text) {
  for (size_t at = 0; (at = text.find("//", at)) != std::string::npos;) {
    while (at < text.size() && text[at] != '\n') text[at++] = ' ';
  }
  std::vector<Word> words;
  for (size_t at = 0, end = 0; at < text.size(); at = end) {
    while (end < text.size()) {
      const auto c = static_cast<unsigned char>(text[end]);
      if (c == ':' && text[end + 1] == ':') {
        end += 2;
      } else if (std::isalnum(c) != 0 || c == '_' || c == '.' || c == '%' || c == '$') {
        ++end;
      } else {
        break;
      }
    }
    if (end > at || std::isspace(static_cast<unsigned char>(text[end++])) == 0) words.emplace_back(&text[at], end - at);
  }
  return words;
}

u64 number(Word word) {
  if (word.ends_with('U')) word.remove_suffix(1);
  const bool hex = word.size() > 2 && word[0] == '0' && Word("xXfFdD").find(word[1]) != Word::npos;
  u64 value = 0;
  const char* end = word.data() + word.size();
  if (std::from_chars(word.data() + (hex ? 2 : 0), end, value, hex ? 16 : 10).ptr != end)
    throw Fault("cannot read the number " + std::string(word));
  return value;
}

u32 allot(u32& used, u32 bytes, u32 alignment) {
  used = (used + alignment - 1) / alignment * alignment + bytes;
  return used - bytes;
}

class Parser {
 public:
  explicit Parser(std::string& module) : words_(split(module)), scopes_(1) {
    const std::pair<const char*, Preset::Base> specials[] = {
        {"%tid.x", Preset::thread},    {"%laneid", Preset::lane},    {"%ctaid.x", Preset::block_x},
        {"%ctaid.y", Preset::block_y}, {"%ntid.x", Preset::threads}, {"%nctaid.x", Preset::grid_x},
        {"%nctaid.y", Preset::grid_y}};
    for (const auto& [name, base] : specials) names()[name] = preset(base, 0);
    for (const char* name : {"%tid.y", "%tid.z", "%ctaid.z"}) names()[name] = preset(Preset::none, 0);
    for (const char* name : {"%ntid.y", "%ntid.z", "%nctaid.z"}) names()[name] = preset(Preset::none, 1);
    names()["_"] = code_.slots++;
  }

  Code entry(Word name) && {
    while (at_ < words_.size()) {
      const Word word = next();
      if (word == ".entry" || word == ".func") index_function();
      if (word == ".shared" || word == ".global" || word == ".const") variable(word);
    }
    function(name, nullptr);
    emit("exit");
    for (const auto& [index, from, label] : branches_) {
      size_t scope = from;
      while (scope != 0 && !scopes_[scope].labels.contains(label)) scope = scopes_[scope].parent;
      code_.instructions[index].target = scopes_[scope].labels.at(label);
    }
    return std::move(code_);
  }

 private:
  struct Scope {
    size_t parent = 0;
    std::unordered_map<std::string, int> names;  ///< -1 for the prefix of numbered registers
    std::unordered_map<Word, int> labels;
  };

  Word next() { return words_.at(at_++); }
  bool take(Word word) { return words_.at(at_) == word && ++at_ > 0; }
  void skip_past(Word word) {
    while (next() != word) {
    }
  }
  std::unordered_map<std::string, int>& names() { return scopes_[scope_].names; }
  void open_scope() {
    scopes_.emplace_back().parent = scope_;
    scope_ = scopes_.size() - 1;
  }
  Instruction& emit(Word name) {
    Instruction& made = code_.instructions.emplace_back();
    made.text = name, made.words = {name};
    return made;
  }

  int preset(Preset::Base base, u64 value) {
    const auto [place, is_new] = presets_.try_emplace({base, value}, code_.slots);
    if (is_new) code_.presets.push_back({code_.slots++, base, value});
    return place->second;
  }

  void index_function() {
    const size_t start = at_;
    if (take("(")) skip_past(")");
    const Word name = next();
    while (words_.at(at_) != "{" && words_[at_] != ";") ++at_;
    if (next() == ";") return;
    functions_[name] = start;
    for (int depth = 1; depth > 0; ++at_) depth += (words_.at(at_) == "{") - (words_[at_] == "}");
  }

  struct Declared {
    Word name;
    u32 element_bytes = 1, bytes = 0, alignment = 1;
  };

  Declared declaration() {
    Declared d;
    for (d.name = next(); d.name[0] == '.'; d.name = next()) {
      if (d.name == ".align") d.alignment = static_cast<u32>(number(next()));
      if (const auto type = type_named(d.name.substr(1))) d.element_bytes = type->bytes();
    }
    d.bytes = d.element_bytes;
    d.alignment = std::max(d.alignment, d.bytes);
    if (take("[")) d.bytes *= take("]") ? 0 : static_cast<u32>(number(words_[(at_ += 2) - 2]));
    return d;
  }

  void variable(Word space) {
    const Declared d = declaration();
    int& slot = names()[std::string(d.name)];
    if (space == ".shared") {
      slot = d.bytes == 0 ? preset(Preset::dynamic_shared, 0)
                          : preset(Preset::none, kSharedStart + allot(code_.static_shared_bytes, d.bytes, d.alignment));
    } else if (space == ".local" || space == ".param") {
      slot = preset(Preset::frame, allot(code_.frame_bytes, d.bytes, d.alignment));
    } else {
      auto* data = reinterpret_cast<char*>(code_.globals.emplace_back(d.bytes / 8 + 1).data());
      slot = preset(Preset::none, reinterpret_cast<u64>(data));
      if (take("=")) {
        take("{");
        do {
          const u64 value = take("-") ? 0 - number(next()) : number(next());
          std::memcpy(data, &value, d.element_bytes);
          data += d.element_bytes;
        } while (take(","));
      }
    }
    skip_past(";");
  }

  // A callee's parameters, its result first, are other names for the caller's `actual` ones.
  void function(Word name, const std::vector<int>* actual) {
    if (!functions_.contains(name)) throw Fault("no function is named " + std::string(name));
    const size_t resume = std::exchange(at_, functions_[name]), caller = std::exchange(scope_, 0);
    open_scope();
    u32 parameter_bytes = 0;
    size_t count = 0;
    for (Word word = next(); word != "{"; word = next()) {
      if (word == ".maxntid") code_.most_threads = static_cast<u32>(number(next()));
      if (word != ".param") continue;
      const Declared d = declaration();
      if (actual == nullptr) code_.parameters.emplace_back(allot(parameter_bytes, d.bytes, d.alignment), d.bytes);
      names()[std::string(d.name)] =
          actual != nullptr ? actual->at(count++) : preset(Preset::parameters, code_.parameters.back().first);
    }
    const size_t own = scope_;
    while (scope_ >= own) statement();
    scopes_[own].labels["ret"] = static_cast<int>(code_.instructions.size());
    at_ = resume, scope_ = caller;
  }

  void statement() {
    const Word word = next();
    if (word == "{") return open_scope();
    if (word == ".pragma") return skip_past(";");
    if (word == ".local" || word == ".param" || word == ".shared") return variable(word);
    if (word == "}") {
      scope_ = scopes_[scope_].parent;
    } else if (word.starts_with(".reg")) {
      while (words_.at(at_)[0] == '.') ++at_;
      do {
        int& slot = names()[std::string(next())];
        slot = take("<") ? (at_ += 2, -1) : code_.slots++;
      } while (next() == ",");
    } else if (take(":")) {
      scopes_[scope_].labels[word] = static_cast<int>(code_.instructions.size());
    } else if (word != ";") {
      --at_;
      instruction();
    }
  }

  void instruction() {
    Instruction made;
    const char* const start = words_[at_].data();
    if (take("@")) made.guard_negated = take("!"), made.guard = slot(next());
    for (Word rest = next(); !rest.empty(); rest.remove_prefix(std::min(rest.size(), made.words.back().size() + 1))) {
      made.words.push_back(rest.substr(0, rest.find('.')));
      if (const auto type = type_named(made.words.back())) made.types.push_back(*type);
    }
    if (made.name() == "call") return call();
    if (made.name() == "bra" || made.name() == "ret")
      branches_.emplace_back(code_.instructions.size(), scope_, made.name() == "ret" ? "ret" : next());
    for (; words_.at(at_) != ";"; take(",")) made.operands.push_back(operand());
    made.text = Word(start, next().data());
    code_.instructions.push_back(std::move(made));
  }

  void call() {
    Word callee;
    std::vector<int> actual;
    for (Word word = next(); word != ";"; word = next()) {
      if (functions_.contains(word)) {
        callee = word;
      } else if (word.size() > 1) {
        actual.push_back(slot(word));
      }
    }
    function(callee, &actual);
  }

  Operand operand() {
    Operand made;
    made.negated = take("!");
    const bool is_address = take("[");
    do {
      if (take("{")) {
        for (; !take("}"); take(",")) made.slots.push_back(slot(next()));
      } else {
        made.slots.push_back(slot(next()));
      }
      if (take("+")) made.offset = static_cast<i64>(take("-") ? 0 - number(next()) : number(next()));
    } while (take("|") || (is_address && take(",")));
    if (is_address) skip_past("]");
    return made;
  }

  int slot(Word word) {
    if (word == "-") return preset(Preset::none, 0 - number(next()));
    if (std::isdigit(static_cast<unsigned char>(word[0])) != 0) return preset(Preset::none, number(word));
    const std::string name(word), prefix = name.substr(0, name.find_last_not_of("0123456789") + 1);
    for (size_t scope = scope_;; scope = scopes_[scope].parent) {
      auto& known = scopes_[scope].names;
      if (const auto found = known.find(name); found != known.end()) return found->second;
      if (const auto found = known.find(prefix); found != known.end() && found->second < 0)
        return known[name] = code_.slots++;
      if (scope == 0) throw Fault("nothing is named " + name);
    }
  }

  std::vector<Word> words_;
  size_t at_ = 0, scope_ = 0;
  std::deque<Scope> scopes_;
  std::map<Word, size_t> functions_;
  std::map<std::pair<Preset::Base, u64>, int> presets_;
  std::vector<std::tuple<size_t, size_t, Word>> branches_;
  Code code_;
};

}  // namespace

Rounding Instruction::rounding() const {
  if (has("rna")) return Rounding::nearest_away;
  if (has("rz") || has("rzi")) return Rounding::zero;
  if (has("rm") || has("rmi")) return Rounding::down;
  return has("rp") || has("rpi") ? Rounding::up : Rounding::nearest;
}

Code parse_entry(std::string& module, std::string_view entry) { return Parser(module).entry(entry); }

}  // namespace emulator
