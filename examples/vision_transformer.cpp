// A vision transformer that tells in which direction the stripes of a noisy image run.
//   vision_transformer train --out runs/vit      (also compare, plan and bench step; see --help)
#include <flashtape/flashtape.h>
#include <flashtape/program.h>

#include <numbers>

// An image is 16 pixels high and is cut into patches of 4 x 4. It is as wide as the context, so it has that
// many patches.
constexpr int kHeight = 16, kPatch = 4, kClasses = 8;
constexpr int kWidth = 64, kHeads = 4, kLayers = 2;

ft::NamedTensors draw_images(const ft::BatchRequest& request) {
  ft::require(request.context % kPatch == 0, "the context must be a multiple of ", kPatch);
  const auto count = [](int n) { return ft::cast(ft::Tensor::range(n), ft::DType::f32); };
  const ft::Var x = count(request.context), y = ft::unsqueeze(count(kHeight), 1);
  const ft::Shape one_each{request.rows, 1, 1};
  const ft::Tensor labels = ft::random::integers({request.rows}, kClasses);
  const ft::Var angle = ft::cast(labels.reshape(one_each), ft::DType::f32) * (std::numbers::pi / kClasses);
  const ft::Var phase = ft::random::uniform(one_each, 0, 2 * std::numbers::pi);
  const ft::Var stripes = ft::sin(1.5 * (x * ft::cos(angle) + y * ft::sin(angle)) + phase);
  return {{"images", (stripes + ft::random::normal(stripes.shape())).value()}, {"labels", labels}};
}

class VisionTransformer : public ft::Model {
 public:
  explicit VisionTransformer(const ft::ModelSetup& setup)
      : Model(setup.device, setup.dtype),
        embed_(parameters(), "patches", kPatch * kPatch, kWidth),
        positions_(parameters(), "positions", {.context = setup.context, .width = kWidth}),
        norm_(parameters(), "norm", kWidth),
        head_(parameters(), "head", kWidth, kClasses) {
    const ft::BlockOptions block{.attention = {.width = kWidth, .heads = kHeads, .causal = ft::Causal::none},
                                 .mlp = {.width = kWidth, .dropout = 0.1}};
    for (int layer = 0; layer < kLayers; ++layer) blocks_.emplace_back(parameters(), layer, block);
  }

  // Images [B, height, width] to logits [B, classes].
  ft::Var classify(const ft::Tensor& images, ft::Pass pass) const {
    const int64_t batch = images.dim(0);
    const ft::Tensor grid = images.to(dtype()).reshape({batch, kHeight / kPatch, kPatch, -1, kPatch});
    const ft::Tensor patches = grid.transpose(2, 3).reshape({batch, -1, kPatch * kPatch});
    ft::Var x = positions_(embed_(patches), pass);
    x = ft::run_blocks(blocks_, x, pass);
    return head_(norm_(ft::mean(x, 1)));
  }

  ft::Var loss(const ft::NamedTensors& batch, const ft::Pass& pass) const override {
    return ft::cross_entropy(classify(batch["images"], pass), batch["labels"]);
  }

 private:
  ft::Linear embed_;
  ft::Positions positions_;
  std::vector<ft::Block> blocks_;
  ft::Norm norm_;
  ft::Linear head_;
};

int main(int argc, char** argv) {
  const ft::BatchSource images = ft::BatchSource::generated(draw_images);
  const ft::Task task{
      .name = "a vision transformer",
      .model = [](const ft::ModelSetup& setup) { return std::make_shared<VisionTransformer>(setup); },
      .training = images,
      .held_out = images,
      .recipe = {.steps = 300,
                 .batch = 32,
                 .context = 64,
                 .optimizer = {.learning_rate = 3e-3},
                 .warmup_steps = 20,
                 .eval_every = 50}};
  return ft::program_main(argc, argv, task);
}
