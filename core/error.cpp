#include "flashtape/core/error.h"

namespace ft::detail {

std::string join_parts(std::initializer_list<Printable> parts) {
  std::ostringstream text;
  for (const Printable& part : parts) part.print(text);
  return text.str();
}

void throw_error(std::initializer_list<Printable> parts) { throw Error(join_parts(parts)); }

}  // namespace ft::detail
