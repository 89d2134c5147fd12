// The Python module. Its types are described in ../_core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/variant.h>
#include <nanobind/stl/vector.h>

#include <algorithm>

#include "model.h"
#include "piecewise.h"

namespace nb = nanobind;
using namespace nb::literals;
using namespace specrouter;

namespace {

using RawRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Inputs = nb::ndarray<const float, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Buffer = nb::ndarray<const uint8_t, nb::ndim<1>, nb::c_contig, nb::device::cpu>;
using Outputs = nb::ndarray<nb::numpy, float, nb::ndim<2>>;
using Indices = std::vector<int>;
using Numbers = std::vector<float>;
using LocalFields = std::tuple<Indices, int, int, int, int, int>;
using Store = std::shared_ptr<KvStore>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

void pack(Matrix* self, std::shared_ptr<Cpu> cpu, const std::vector<RawRows>& tensors,
          const std::string& type, Numbers bias, Numbers scales, bool compact, Arena* arena) {
  require(!tensors.empty(), "a matrix needs at least one tensor");
  size_t row_bytes = tensors[0].shape(1);
  std::vector<const std::byte*> rows;
  for (const RawRows& tensor : tensors) {
    require(tensor.shape(1) == row_bytes, "the tensors of a matrix must be equally wide");
    for (size_t row = 0; row < tensor.shape(0); ++row) {
      rows.push_back(reinterpret_cast<const std::byte*>(tensor.data()) + row * row_bytes);
    }
  }
  require(rows.size() < 1u << 30, "a matrix has an impossible size");
  nb::gil_scoped_release unlocked;
  new (self) Matrix(std::move(cpu), rows, row_bytes, file_type(type),
                    {std::move(bias), std::move(scales), compact, arena});
}

void fill_codebook(const std::string& type, const Buffer& ranks) {
  Codebook* codebook = file_type(type).codebook;
  require(codebook, "that type has no codebook");
  codebook->fill({ranks.data(), ranks.size()});
}

Shared quantise(const Matrix& source, Format format, Arena* arena) {
  return std::make_shared<Matrix>(source, format, arena);
}

Numbers row(const Matrix& matrix, int output) {
  require(output >= 0 && output < matrix.outputs(), "the matrix has no such output");
  Numbers weights(matrix.inputs());
  matrix.unpack(output, weights.data());
  return weights;
}

nb::bytes read_page(const KvStore& store, int index) {
  std::span<std::byte> page = store.page(index);
  auto copy = nb::steal<nb::bytes>(PyBytes_FromStringAndSize(nullptr, page.size()));
  if (!copy.is_valid()) throw nb::python_error();
  auto* to = reinterpret_cast<std::byte*>(PyBytes_AsString(copy.ptr()));
  nb::gil_scoped_release unlocked;
  std::ranges::copy(page, to);
  return copy;
}

void write_page(KvStore& store, int index, const Buffer& bytes) {
  std::span<std::byte> page = store.page(index);
  require(bytes.size() == page.size(), "the bytes are not the size of a page");
  nb::gil_scoped_release unlocked;
  std::copy_n(reinterpret_cast<const std::byte*>(bytes.data()), page.size(), page.data());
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
    auto given = field<std::optional<LocalFields>>(span, "local");
    Local local = given
                      ? std::apply([](auto&... each) { return Local{std::move(each)...}; }, *given)
                      : Local{list("pages"), number("fork"), -1, 0, -1, 0};
    spans.push_back({list("tokens"), list("positions"), list("slots"), list("pages"),
                     number("wanted"), number("fork"), number("reach"), std::move(local),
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
      .value("gelu", Activation::gelu)
      .value("clamped", Activation::clamped)
      .value("squared", Activation::squared);
  nb::class_<SelfAttention>(m, "SelfAttention")
      .def(nb::init<Stack, Shared, int, int, int, int, int, int, int, float, bool, Gains, Gains,
                    Gains, Numbers, float, int>(),
           "inputs"_a, "output"_a, "heads"_a, "kv_heads"_a, "dim"_a, "made"_a, "layer"_a,
           "window"_a, "rope"_a, "scale"_a, "gated"_a, "query_norm"_a, "key_norm"_a, "value_norm"_a,
           "sinks"_a, "growth"_a, "period"_a);
  nb::class_<DeltaNet>(m, "DeltaNet")
      .def(nb::init<Stack, Shared, int, int, int, int, int, Numbers, Numbers, Numbers, Gains,
                    bool>(),
           "inputs"_a, "output"_a, "key_heads"_a, "heads"_a, "key_dim"_a, "dim"_a, "layer"_a,
           "convolution"_a, "decays"_a, "decay_biases"_a, "norm"_a, "tiled"_a);
  nb::class_<Mamba2>(m, "Mamba2")
      .def(nb::init<Shared, Shared, int, int, int, int, int, Numbers, Numbers, Numbers, Numbers,
                    Numbers, Gains>(),
           "input"_a, "output"_a, "groups"_a, "heads"_a, "key_dim"_a, "dim"_a, "layer"_a,
           "convolution"_a, "biases"_a, "decays"_a, "step_biases"_a, "skips"_a, "norm"_a);
  nb::class_<ShortConvolution>(m, "ShortConvolution")
      .def(nb::init<Shared, Shared, int, Numbers, Numbers>(), "input"_a, "output"_a, "layer"_a,
           "convolution"_a, "biases"_a);
  nb::class_<Mlp>(m, "Mlp").def(nb::init<Stack, Shared, Activation, bool>());
  nb::enum_<Scoring>(m, "Scoring")
      .value("softmax", Scoring::softmax)
      .value("sigmoid", Scoring::sigmoid);
  nb::class_<Experts>(m, "Experts")
      .def(nb::init<Shared, Gains, std::vector<Mlp>, Numbers, Numbers, Scoring, int, bool,
                    std::vector<Shared>>());
  nb::class_<LayerInput>(m, "LayerInput").def(nb::init<Shared, Shared, Activation, int>());
}

void bind_piecewise(nb::module_& m) {
  nb::class_<Piecewise>(m, "Piecewise")
      .def(nb::init<std::shared_ptr<Cpu>, Stores, std::vector<Rope>, float, int, int, bool>())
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
  nb::enum_<KvType>(m, "KvType").value("int16", KvType::int16).value("int8", KvType::int8);
  m.def("kv_head_bytes", [](KvType type, int dim) { return KvPage{type, dim}.bytes(); });
  nb::class_<KvStore>(m, "KvStore")
      .def(nb::init<int, const std::vector<size_t>&>())
      .def_prop_ro("page_bytes", &KvStore::page_bytes)
      .def("read", read_page)
      .def("write", write_page);
  nb::class_<Stores>(m, "Stores")
      .def(nb::init<Store, Store, Store, KvType>())
      .def_ro("global_", &Stores::global)
      .def_ro("local", &Stores::local)
      .def_ro("states", &Stores::states);
  nb::class_<Rope>(m, "Rope").def(nb::init<Numbers, float>());
  nb::class_<ResidualBranch>(m, "ResidualBranch").def(nb::init<Gains, Part, Gains>());
  nb::class_<ResidualBlock>(m, "ResidualBlock")
      .def(nb::init<std::vector<ResidualBranch>, Gains, float, float>());
  nb::class_<LayerInputs>(m, "LayerInputs").def(nb::init<Shared, Shared, Gains, float, float>());
  nb::class_<Weights>(m, "Weights")
      .def(nb::init<Shared, float, std::optional<LayerInputs>, std::vector<ResidualBlock>, Gains,
                    Shared, float>(),
           "embedding"_a, "embedding_scale"_a, "layer_inputs"_a.none(), "blocks"_a, "final_norm"_a,
           "lm_head"_a, "logit_cap"_a);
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
  nb::dict bits;
  nb::list with_codebooks;
  for (const FileType& type : file_types()) {
    bits[type.name] = packing(type.format).bits_per_weight();
    if (type.codebook) with_codebooks.append(type.name);
  }
  m.attr("PACKED_BITS") = bits;
  m.attr("CODEBOOK_TYPES") = with_codebooks;
  m.def("fill_codebook", fill_codebook);
  nb::enum_<Format>(m, "Format")
      .value("int8", Format::int8)
      .value("int6", Format::int6)
      .value("int4", Format::int4);
  nb::class_<LoopTimes>(m, "LoopTimes")
      .def_ro("name", &LoopTimes::name)
      .def_ro("threads", &LoopTimes::threads)
      .def_ro("task_us", &LoopTimes::task_us);
  nb::class_<Cpu>(m, "Cpu")
      .def(nb::init<int, const std::string&>())
      .def("simulate",
           [](Cpu& cpu, int threads) {
             CpuLock lock(cpu);
             cpu.threads.simulate(threads);
           })
      .def("take_times", [](Cpu& cpu) {
        CpuLock lock(cpu);
        return cpu.threads.take_times();
      });
  nb::class_<Arena>(m, "Arena").def(nb::init<std::vector<int>>());
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", pack, "cpu"_a, "tensors"_a, "dtype"_a, "bias"_a, "scales"_a = Numbers(),
           "compact"_a = false, "arena"_a = nb::none())
      .def("quantise", quantise, "format"_a, "arena"_a = nb::none(), Unlocked())
      .def("row", row, nb::call_guard<DefaultFloatMode>())
      .def("rows", rows, nb::call_guard<DefaultFloatMode>())
      .def("product", &Matrix::product, Unlocked())
      .def_prop_ro("bytes", &Matrix::bytes)
      .def("stream", &Matrix::stream, Unlocked());
  bind_parts(m);
  bind_model(m);
  bind_piecewise(m);
}
