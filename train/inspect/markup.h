// What the reports share: their templates, and the escaping of text.
#pragma once

#include <map>
#include <string>
#include <string_view>

namespace ft::detail {

// The files of this folder that the build embeds.
const char* report_html();
const char* report_css();
const char* report_js();
const char* curves_html();

// As the text of an HTML or SVG element. Control codes and bytes that are not UTF-8 become U+FFFD.
std::string escaped(std::string_view text);

// Each {{name}} is replaced in one pass, so that a part's own text is never taken for a name.
std::string filled(std::string_view page, const std::map<std::string_view, std::string>& parts);

}  // namespace ft::detail
