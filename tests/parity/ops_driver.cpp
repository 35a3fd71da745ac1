// flashtape_parity_ops DEVICE IN OUT: runs one op for each entry of IN's metadata, which maps a case's name
// to "op a b", where a and b are the op's numbers. A case has the tensors NAME/x and maybe NAME/y, NAME/index
// and NAME/dy. OUT gets NAME/out, and if there is a dy, the gradients NAME/x and NAME/y.
#include <flashtape/flashtape.h>

#include <iostream>

namespace {

using namespace ft;

// Each expert's weights [E, 1 + 3 H, C] are its row of the router, then its up projection, and then the
// transpose of its down projection. The result is the layer's, and then the balancing loss.
Var experts(const Var& x, const Var& weights, int chosen, double balance) {
  const int64_t hidden = weights.dim(1) / 3;
  Parameters unused(x.device());
  Experts layer(unused, "experts",
                {x.dim(-1), hidden, weights.dim(0), chosen, ActivationKind::swiglu, balance});
  const std::vector<Var> parts = split(weights, {1, 2 * hidden, hidden}, 1);
  layer.router.weight = squeeze(parts[0], 1), layer.up = parts[1], layer.down = transpose(parts[2], 1, 2);
  return concat(
      {reshape(layer(x, {.training = true}), {-1}), layer.route(x).balancing_loss().value().reshape({1})}, 0);
}

Var apply(const std::string& op, const Var& x, const Var& y, const Tensor& index, double a, double b) {
  const int dim = static_cast<int>(std::clamp(a, -9.0, 9.0)),
            count = static_cast<int>(std::clamp(b, -1e6, 1e6));
  const std::map<std::string, std::function<Var()>> ops{
      {"abs", [&] { return abs(x); }},
      {"sin", [&] { return sin(x); }},
      {"cos", [&] { return cos(x); }},
      {"pow", [&] { return pow(x, a); }},
      {"clamp", [&] { return clamp(x, a, b); }},
      {"log_sigmoid", [&] { return log_sigmoid(x); }},
      {"relu_squared", [&] { return relu_squared(x); }},
      {"softmax", [&] { return softmax(x, dim); }},
      {"log_softmax", [&] { return log_softmax(x, dim); }},
      {"logsumexp", [&] { return logsumexp(x, dim, b != 0); }},
      {"cross_entropy_per_token", [&] { return cross_entropy_per_token(x, index); }},
      {"gather", [&] { return gather(x, dim, index); }},
      {"index_select", [&] { return index_select(x, dim, index); }},
      {"index_add", [&] { return index_add(x, dim, index, y); }},
      {"max", [&] { return max(x, dim, b != 0); }},
      {"argmax", [&] { return argmax(x, dim, b != 0); }},
      {"min", [&] { return min(x, dim, b != 0); }},
      {"argmin", [&] { return argmin(x, dim, b != 0); }},
      {"sum", [&] { return sum(x, dim, b != 0); }},
      {"cumsum", [&] { return cumsum(x, dim); }},
      {"sort", [&] { return sort(x, dim, b != 0).values; }},
      {"argsort", [&] { return argsort(x, dim, b != 0); }},
      {"maximum", [&] { return y.defined() ? maximum(x, y) : maximum(x, a); }},
      {"minimum", [&] { return y.defined() ? minimum(x, y) : minimum(x, a); }},
      {"pad", [&] { return pad(x, dim, count, 1, 2); }},
      {"arithmetic", [&] { return (x * y - 3) / y + x % y - x; }},
      {"causal_conv", [&] { return causal_conv(x, y); }},
      {"grouped_linear", [&] { return grouped_linear(x, y, index); }},
      {"map",
       [&] {
         return ft::map([](auto p, auto q) { return where(p > 0, p * tanh(q), q) + maximum(p, q); }, x, y);
       }},
      {"experts", [&] { return experts(x, y, static_cast<int>(a), b); }},
      {"topk", [&] { return topk(x, count, dim).values; }},
      {"topk_indices", [&] { return topk(x, count, dim).indices; }},
      {"lt", [&] { return y.defined() ? x < y : x < a; }},
      {"le", [&] { return y.defined() ? x <= y : x <= a; }},
      {"gt", [&] { return y.defined() ? x > y : x > a; }},
      {"ge", [&] { return y.defined() ? x >= y : x >= a; }},
      {"eq", [&] { return y.defined() ? equal(x, y) : equal(x, a); }},
      {"ne", [&] { return y.defined() ? not_equal(x, y) : not_equal(x, a); }},
      {"where", [&] { return y.defined() ? where(index, x, y) : where(index, x, a); }},
      {"stack",
       [&] {
         return stack({x, y}, dim);
       }},
      {"split_first", [&] { return split(x, count, dim).front(); }},
      {"split_last", [&] { return split(x, count, dim).back(); }},
      {"squeeze", [&] { return squeeze(x, dim); }},
      {"unsqueeze", [&] { return unsqueeze(x, dim); }},
      {"uniform", [&] { return random::uniform(x.shape(), a, b, x.dtype(), x.device()); }}};
  return ops.at(op)();
}

}  // namespace

int main(int argc, char** argv) try {
  require(argc == 4, "usage: flashtape_parity_ops DEVICE IN OUT");
  const Device device = parse_device(argv[1]);
  const Safetensors in = read_safetensors(argv[2]);
  Safetensors out;
  for (const auto& entry : in.metadata) {
    const std::string prefix = entry.first + "/";
    const auto tensor = [&](const char* name) {
      return in.tensors.contains(prefix + name) ? in.tensors.at(prefix + name).to(device) : Tensor();
    };
    const auto input = [&](const char* name) {
      return tensor(name).defined() && is_floating(tensor(name).dtype()) ? Var::parameter(tensor(name))
                                                                         : tensor(name);
    };
    std::string op, a, b;
    std::istringstream(entry.second) >> op >> a >> b;
    const Var x = input("x"), y = input("y");
    Tape tape;
    const Var result = apply(op, x, y, tensor("index"), std::stod(a), std::stod(b));
    out.tensors[prefix + "out"] = result.value();
    if (!tensor("dy").defined()) continue;
    tape.backward(result, tensor("dy"));
    out.tensors[prefix + "x"] = x.grad();
    if (y.defined()) out.tensors[prefix + "y"] = y.grad();
  }
  write_safetensors(argv[3], out);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
