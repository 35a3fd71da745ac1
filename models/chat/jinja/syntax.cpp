// A parser by recursive descent. Expressions are listed from the loosest binding to the tightest.
#include "flashtape/models/chat/jinja/syntax.h"

#include <algorithm>

#include "flashtape/core/files/json.h"
#include "flashtape/models/chat/jinja/tokens.h"

namespace ft::detail::jinja {
namespace {

constexpr size_t kMostTemplateBytes = 256 << 10;

class Parser {
 public:
  using Words = std::initializer_list<std::string_view>;

  Parser(std::string_view source, Syntax& syntax) : tokens_(tokenize(source)), syntax_(syntax) {}

  const Node* run() try { return statements({}); } catch (const Error& error) {
    fail("line ", next().line, ": ", error.what());
  }

 private:
  const Token& next(size_t ahead = 0) const { return tokens_[std::min(at_ + ahead, tokens_.size() - 1)]; }
  bool sees(Words words) const { return std::ranges::count(words, next().word) > 0; }
  bool take(std::string_view word) { return sees({word}) && ++at_ > 0; }
  void expect(bool is_there, std::string_view what) const {
    if (is_there) return;
    fail("expected ", what, ", got ",
         !next().word.empty()          ? excerpt(next().word)
         : next().type == Token::close ? "the tag's end"
         : next().type == Token::end   ? "the template's end"
                                       : "a constant");
  }
  void skip(std::string_view word) { expect(take(word), word); }
  const Token& skip(Token::Type type, std::string_view what) {
    expect(next().type == type, what);
    return tokens_[at_++];
  }
  void close_tag() { skip(Token::close, "the tag's end"); }

  Node* make(Node::Type type, std::vector<const Node*> parts = {}, const std::string& word = "") {
    return &syntax_.nodes.emplace_back(
        Node{type, tokens_[at_ == 0 ? 0 : at_ - 1].line, std::move(parts), word});
  }
  const Node* constant(Value value) {
    Node* node = make(Node::constant);
    node->value = std::move(value);
    return node;
  }
  // Makes a node for the name that comes next.
  Node* named(Node::Type type, std::vector<const Node*> parts = {}) {
    Node* node = make(type, std::move(parts), skip(Token::name, "a name").word);
    node->value = text_of(node->word);
    node->symbol = syntax_.symbols.emplace(node->word, syntax_.symbols.size()).first->second;
    return node;
  }

  // Reads up to a statement that starts with one of `ends`, and leaves that word to be taken.
  const Node* statements(Words ends) {
    const Nested level(depth_);
    Node* sequence = make(Node::sequence);
    while (next().type != Token::end) {
      const Token& token = tokens_[at_++];
      if (token.type == Token::statement && sees(ends)) return sequence;
      sequence->parts.push_back(
          token.type == Token::statement
              ? statement()
              : make(Node::output, {token.type == Token::data ? constant(token.value) : tuple()}));
      if (token.type != Token::data) close_tag();
    }
    if (ends.size() > 0) expect(false, *std::rbegin(ends));
    return sequence;
  }
  const Node* body(Words ends) {
    take(":");
    close_tag();
    return statements(ends);
  }
  const Node* body_to(std::string_view end) {
    const Node* node = body({end});
    skip(end);
    return node;
  }

  const Node* statement() {
    if (take("if")) return if_statement();
    if (take("for")) return for_statement();
    if (take("set")) return set_statement();
    if (take("macro")) return macro();
    if (sees({"break", "continue"})) return named(Node::jump);
    if (take("filter")) return make(Node::output, {filtered_block("endfilter", /*starts_with_name=*/true)});
    if (!take("generation"))
      fail("the statement ", excerpt(next().word), " is out of place or not implemented");
    syntax_.has_generation = true;
    return make(Node::generation, {body_to("endgeneration")});
  }

  const Node* if_statement() {
    const Nested level(depth_);
    Node* node = make(Node::choice, {tuple(/*with_choice=*/false)});
    node->parts.push_back(body({"elif", "else", "endif"}));
    node->parts.push_back(take("elif")   ? if_statement()
                          : take("else") ? body_to("endif")
                                         : (skip("endif"), nullptr));
    return node;
  }

  const Node* for_statement() {
    Node* node = make(Node::loop, {target()});
    skip("in");
    node->parts.push_back(tuple(/*with_choice=*/false));
    node->parts.push_back(take("if") ? expression() : nullptr);
    require(!sees({"recursive"}), "a recursive loop is not implemented");
    node->parts.push_back(body({"else", "endfor"}));
    node->parts.push_back(take("else") ? body_to("endfor") : (skip("endfor"), nullptr));
    return node;
  }

  const Node* set_statement() {
    Node* node = make(Node::assignment, {target()});
    node->parts.push_back(take("=") ? tuple() : filtered_block("endset", /*starts_with_name=*/false));
    return node;
  }

  const Node* filtered_block(std::string_view end, bool starts_with_name) {
    Node* capture = make(Node::capture);
    const Node* node = capture;
    while (std::exchange(starts_with_name, false) || take("|")) node = filter(node);
    capture->parts = {body_to(end)};
    return node;
  }

  // A variable, an attribute of a namespace, or several of these.
  const Node* target() {
    const Nested level(depth_);
    std::vector<const Node*> all;
    do {
      if (take("(")) {
        all.push_back(target());
        skip(")");
      } else {
        all.push_back(named(Node::variable));
        if (take(".")) all.back() = named(Node::attribute, {all.back()});
      }
    } while (take(","));
    return all.size() == 1 ? all[0] : make(Node::tuple, all);
  }

  const Node* macro() {
    Node* node = named(Node::macro, {nullptr});
    skip("(");
    items_to(")", [&] {
      Node* parameter = named(Node::keyword);
      parameter->parts = {take("=") ? expression() : nullptr};
      node->parts.push_back(parameter);
    });
    node->parts[0] = body_to("endmacro");
    return node;
  }

  // Calls `read_item` for each of some items between commas.
  void items_to(std::string_view end, const std::function<void()>& read_item) {
    while (!take(end)) {
      read_item();
      if (!sees({end})) skip(",");
    }
  }

  // One expression, or several with commas between them.
  const Node* tuple(bool with_choice = true) {
    const Node* first = with_choice ? expression() : either();
    if (!sees({","})) return first;
    Node* node = make(Node::tuple, {first});
    while (take(",") && next().type != Token::close && !sees({")"}))
      node->parts.push_back(with_choice ? expression() : either());
    return node;
  }

  const Node* expression() {
    const Nested level(depth_);
    const Node* node = either();
    while (take("if")) node = make(Node::choice, {either(), node, take("else") ? expression() : nullptr});
    return node;
  }

  const Node* either() {
    const Node* node = both();
    while (take("or")) node = make(Node::logic, {node, both()}, "or");
    return node;
  }

  const Node* both() {
    const Node* node = negation();
    while (take("and")) node = make(Node::logic, {node, negation()}, "and");
    return node;
  }

  const Node* negation() {
    if (!take("not")) return comparison();
    const Nested level(depth_);
    return make(Node::negation, {negation()});
  }

  // a < b < c stands for a < b and b < c.
  const Node* comparison() {
    const Node *left = arithmetic(0), *all = nullptr;
    while (sees({"==", "!=", "<", "<=", ">", ">=", "in"}) || (sees({"not"}) && next(1).word == "in")) {
      const bool is_negated = take("not");
      const std::string& word = tokens_[at_++].word;
      const Node* right = arithmetic(0);
      const Node* one = make(Node::comparison, {std::exchange(left, right), right}, word);
      if (is_negated) one = make(Node::negation, {one});
      all = all == nullptr ? one : make(Node::logic, {all, one}, "and");
    }
    return all != nullptr ? all : left;
  }

  const Node* arithmetic(int level) {
    const auto operand = [&] { return level == 3 ? with_filters(with_sign()) : arithmetic(level + 1); };
    std::vector<const Node*> parts{operand()};
    while (level == 0   ? sees({"+", "-"})
           : level == 1 ? sees({"~"})
           : level == 2 ? sees({"*", "/", "//", "%"})
                        : sees({"**"})) {
      const std::string& word = tokens_[at_++].word;
      parts.push_back(make(Node::keyword, {operand()}, word));
    }
    return parts.size() == 1 ? parts[0] : make(Node::arithmetic, parts);
  }

  const Node* with_filters(const Node* node) {
    while (sees({"|", "is"})) node = take("|") ? filter(node) : test(node);
    return node;
  }

  const Node* filter(const Node* input) {
    Node* node = named(Node::filter, {input});
    return take("(") ? with_arguments(node) : node;
  }

  // A test's only argument needs no parentheses.
  const Node* test(const Node* input) {
    skip("is");
    const bool is_negated = take("not");
    Node* node = named(Node::test, {input});
    if (take("(")) {
      with_arguments(node);
    } else if (next().type == Token::constant || sees({"[", "{"}) ||
               (next().type == Token::name && !sees({"else", "or", "and"}))) {
      node->parts.push_back(with_suffixes(primary()));
    }
    return is_negated ? make(Node::negation, {node}) : node;
  }

  const Node* with_arguments(Node* node) {
    items_to(")", [&] {
      require(!sees({"*"}), "unpacking arguments with * is not implemented");
      if (take("**")) return node->parts.push_back(make(Node::keyword, {expression()}, "**"));
      if (next().type != Token::name || next(1).word != "=") return node->parts.push_back(expression());
      Node* keyword = named(Node::keyword);
      skip("=");
      keyword->parts = {expression()};
      node->parts.push_back(keyword);
    });
    return node;
  }

  const Node* with_sign() {
    if (!sees({"-", "+"})) return with_suffixes(primary());
    const Nested level(depth_);
    const std::string& word = tokens_[at_++].word;
    return make(Node::arithmetic, {constant(int64_t{0}), make(Node::keyword, {with_sign()}, word)});
  }

  const Node* with_suffixes(const Node* node) {
    while (sees({".", "[", "("})) {
      if (take(".")) {
        node = next().type == Token::constant ? make(Node::item, {node, constant(tokens_[at_++].value)})
                                              : named(Node::attribute, {node});
      } else {
        node = take("(") ? with_arguments(make(Node::call, {node})) : subscript(node);
      }
    }
    return node;
  }

  const Node* subscript(const Node* container) {
    const auto bound = [&] { return sees({":", "]"}) ? constant(nullptr) : expression(); };
    skip("[");
    Node* node = make(Node::item, {container, bound()});
    if (sees({":"})) node->type = Node::slice;
    while (node->type == Node::slice && node->parts.size() < 4)
      node->parts.push_back(take(":") ? bound() : constant(nullptr));
    skip("]");
    return node;
  }

  const Node* primary() {
    if (next().type == Token::constant) return constant(tokens_[at_++].value);
    if (take("true") || take("True")) return constant(true);
    if (take("false") || take("False")) return constant(false);
    if (take("none") || take("None")) return constant(nullptr);
    if (next().type == Token::name) return named(Node::variable);
    if (take("(")) {
      const Node* node = sees({")"}) ? make(Node::tuple) : tuple();
      skip(")");
      return node;
    }
    const bool is_list = take("[");
    expect(is_list || take("{"), "an expression");
    Node* node = make(is_list ? Node::list : Node::dict);
    items_to(is_list ? "]" : "}", [&] {
      node->parts.push_back(expression());
      if (is_list) return;
      skip(":");
      node->parts.push_back(expression());
    });
    return node;
  }

  std::vector<Token> tokens_;
  Syntax& syntax_;
  size_t at_ = 0;
  int depth_ = 0;
};

}  // namespace

Syntax::Syntax(std::string_view source) {
  require(source.size() <= kMostTemplateBytes, "it is over 256 KiB");
  root = Parser(source, *this).run();
}

}  // namespace ft::detail::jinja
