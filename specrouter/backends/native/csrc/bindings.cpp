// The Python module. Its types are described in ../_core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include "model.h"
#include "piecewise.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace specrouter;

namespace {

using RawRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Inputs = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Outputs = nb::ndarray<nb::numpy, float, nb::ndim<2>>;
using Indices = std::vector<int>;
using Numbers = std::vector<float>;
using NearFields = std::tuple<Indices, int, int, int, int, int>;
using Store = std::shared_ptr<KvStore>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

void pack(Matrix* self, std::shared_ptr<Cpu> cpu, const std::vector<RawRows>& parts, Format format,
          Numbers bias) {
  require(!parts.empty(), "a matrix needs at least one part");
  size_t row_bytes = parts[0].shape(1);
  std::vector<const std::byte*> rows;
  for (const RawRows& part : parts) {
    require(part.shape(1) == row_bytes, "the parts of a matrix must be equally wide");
    for (size_t row = 0; row < part.shape(0); ++row) {
      rows.push_back(reinterpret_cast<const std::byte*>(part.data()) + row * row_bytes);
    }
  }
  require(rows.size() < 1u << 30, "a matrix has an impossible size");
  nb::gil_scoped_release unlocked;
  new (self) Matrix(std::move(cpu), rows, row_bytes, format, std::move(bias));
}

Shared quantise(const Matrix& source, Format format) {
  return std::make_shared<Matrix>(source, format);
}

Numbers row(const Matrix& matrix, int output) {
  require(output >= 0 && output < matrix.outputs(), "the matrix has no such output");
  Numbers weights(matrix.inputs());
  matrix.unpack(output, weights.data());
  return weights;
}

Given given(const Inputs& inputs) { return {inputs.data(), inputs.shape(0), inputs.shape(1)}; }

Outputs owned(Result result) {
  float* values = result.values.get();
  nb::capsule owner(values, [](void* data) noexcept { delete[] static_cast<float*>(data); });
  return Outputs(result.values.release(), {result.rows, result.width}, owner,
                 {int64_t(result.stride), 1});
}

template <class Work>
Outputs unlocked(const Work& work) {
  return owned([&] {
    nb::gil_scoped_release released;
    return work();
  }());
}

Outputs rows(const Matrix& matrix, const Indices& outputs) {
  size_t width = matrix.inputs();
  std::unique_ptr<float[]> out(new float[outputs.size() * width]);
  for (size_t i = 0; i < outputs.size(); ++i) {
    require(outputs[i] >= 0 && outputs[i] < matrix.outputs(), "the matrix has no such output");
    matrix.unpack(outputs[i], out.get() + i * width);
  }
  return owned({std::move(out), outputs.size(), width, width});
}

template <class Type>
Type field(nb::handle span, const char* name) {
  Type value;
  if (!nb::try_cast(span.attr(name), value)) throw nb::type_error("a span has a wrong type");
  return value;
}

std::vector<Span> spans_of(nb::sequence batch) {
  std::vector<Span> spans;
  for (nb::handle span : batch) {
    auto list = [&](const char* name) { return field<Indices>(span, name); };
    auto number = [&](const char* name) { return field<int>(span, name); };
    auto own = field<std::optional<NearFields>>(span, "near");
    Near near = own ? std::apply([](auto&... each) { return Near{std::move(each)...}; }, *own)
                    : Near{list("pages"), number("fork"), -1, 0, -1, 0};
    spans.push_back({list("tokens"), list("positions"), list("slots"), list("pages"),
                     number("wanted"), number("fork"), number("reach"), std::move(near),
                     list("text")});
  }
  return spans;
}

Outputs forward(Model& model, const std::vector<Span>& spans, int frequent, float never,
                const Taps& taps) {
  size_t rows = 0, width = model.logits_stride();
  for (const Span& span : spans) rows += span.wanted;
  return unlocked(
      [&] { return Result{model.forward(spans, frequent, never, taps), rows, width, width}; });
}

std::tuple<Outputs, Outputs> tapped(Model& model, nb::sequence batch, int frequent, float never,
                                    std::vector<Tap> taps, bool whole) {
  std::vector<Span> spans = spans_of(batch);
  size_t rows = 0, width = taps.size() * model.width();
  for (const Span& span : spans) rows += span.tokens.size();
  auto states = std::make_unique<float[]>(rows * width);
  Outputs logits = forward(model, spans, frequent, never, {std::move(taps), whole, states.get()});
  return {logits, owned({std::move(states), rows, width, width})};
}

void bind_parts(nb::module_& m) {
  nb::enum_<Activation>(m, "Activation")
      .value("silu", Activation::silu)
      .value("gelu", Activation::gelu);
  nb::class_<SelfAttention>(m, "SelfAttention")
      .def(nb::init<Stack, Shared, int, int, int, int, int, int, int, float, bool, Gains, Gains,
                    Gains, float, int>(),
           "inputs"_a, "output"_a, "heads"_a, "kv_heads"_a, "dim"_a, "made"_a, "layer"_a,
           "window"_a, "rope"_a, "scale"_a, "gated"_a, "query_norm"_a, "key_norm"_a, "value_norm"_a,
           "growth"_a, "period"_a);
  nb::class_<DeltaNet>(m, "DeltaNet")
      .def(nb::init<Stack, Shared, int, int, int, int, int, Numbers, Numbers, Numbers, Gains,
                    bool>(),
           "inputs"_a, "output"_a, "key_heads"_a, "heads"_a, "key_dim"_a, "dim"_a, "layer"_a,
           "convolution"_a, "decays"_a, "decay_biases"_a, "norm"_a, "tiled"_a);
  nb::class_<Mlp>(m, "Mlp").def(nb::init<Stack, Shared, Activation, bool>());
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<Shared, Gains, std::vector<Mlp>, Numbers, int, bool>());
  nb::class_<LayerInput>(m, "LayerInput").def(nb::init<Shared, Shared, Activation, int>());
}

void bind_piecewise(nb::module_& m) {
  nb::class_<Piecewise>(m, "Piecewise")
      .def(nb::init<std::shared_ptr<Cpu>, Stores, std::vector<Rope>, float, int, int>())
      .def("attend",
           [](Piecewise& self, const SelfAttention& part, Inputs inputs, nb::sequence batch) {
             std::vector<Span> spans = spans_of(batch);
             return unlocked([&] { return self.attend(part, given(inputs), spans); });
           })
      .def("feed",
           [](Piecewise& self, const Mlp& part, Inputs inputs) {
             return unlocked([&] { return self.feed(part, given(inputs)); });
           })
      .def("feed",
           [](Piecewise& self, const Experts& part, Inputs inputs) {
             return unlocked([&] { return self.mix(part, given(inputs)); });
           })
      .def("multiply", [](Piecewise& self, const Shared& matrix, Inputs inputs,
                          std::vector<Indices> texts, int frequent, float never) {
        return unlocked([&] {
          return self.multiply(matrix, given(inputs), std::move(texts), frequent, never);
        });
      });
}

void bind_model(nb::module_& m) {
  nb::class_<KvStore>(m, "KvStore").def(nb::init<int, const std::vector<size_t>&>());
  nb::class_<Stores>(m, "Stores").def(nb::init<Store, Store, Store>());
  nb::class_<Rope>(m, "Rope").def(nb::init<Numbers, float>());
  nb::class_<Branch>(m, "Branch").def(nb::init<Gains, Part, Gains>());
  nb::class_<Block>(m, "Block").def(nb::init<std::vector<Branch>, Gains, float, float>());
  nb::class_<LayerInputs>(m, "LayerInputs").def(nb::init<Shared, Shared, Gains, float, float>());
  nb::class_<Weights>(m, "Weights")
      .def(nb::init<Shared, float, std::optional<LayerInputs>, std::vector<Block>, Gains, Shared,
                    float>(),
           "embedding"_a, "embedding_scale"_a, "layer_inputs"_a.none(), "blocks"_a, "final_norm"_a,
           "head"_a, "logit_cap"_a);
  nb::class_<Model>(m, "Model")
      .def(nb::init<std::shared_ptr<Cpu>, Stores, Weights, std::vector<Rope>, float>())
      .def("forward",
           [](Model& self, nb::sequence batch, int frequent, float never) {
             return forward(self, spans_of(batch), frequent, never, {});
           })
      .def("tapped", tapped);
  nb::class_<Tap>(m, "Tap").def(nb::init<size_t, Gains>());
}

}  // namespace

NB_MODULE(_core, m) {
  // An engine that was never closed still holds its models when the interpreter exits.
  nb::set_leak_warnings(false);
  m.attr("PAGE_SIZE") = kPageSize;
  m.def("instruction_sets", instruction_sets);
  nb::enum_<Format>(m, "Format")
      .value("float32", Format::float32)
      .value("bfloat16", Format::bfloat16)
      .value("float16", Format::float16)
      .value("int8", Format::int8)
      .value("int6", Format::int6)
      .value("int4", Format::int4)
      .value("q4_1", Format::q4_1)
      .value("q5_0", Format::q5_0)
      .value("q5_1", Format::q5_1)
      .value("iq4_nl", Format::iq4_nl)
      .value("q2_k", Format::q2_k)
      .value("q3_k", Format::q3_k)
      .value("q4_k", Format::q4_k)
      .value("q5_k", Format::q5_k)
      .value("q6_k", Format::q6_k)
      .value("iq4_xs", Format::iq4_xs);
  nb::class_<Cpu>(m, "Cpu").def(nb::init<int, const std::string&>());
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", pack)
      .def("quantise", quantise, Unlocked())
      .def("row", row)
      .def("rows", rows)
      .def("product", &Matrix::product)
      .def_prop_ro("bytes", &Matrix::bytes)
      .def("stream", &Matrix::stream, Unlocked());
  bind_parts(m);
  bind_model(m);
  bind_piecewise(m);
}
