// The Python module. Its types are described in ../_core.pyi.
#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "model.h"

namespace nb = nanobind;
using namespace specrouter;

namespace {

using RawRows = nb::ndarray<const uint8_t, nb::ndim<2>, nb::c_contig, nb::device::cpu>;
using Logits = nb::ndarray<nb::numpy, float, nb::ndim<2>>;
using Indices = std::vector<int>;
using Gains = std::vector<float>;
using Shared = std::shared_ptr<Matrix>;
using LayerParts = std::tuple<Gains, Stack, Shared, Gains, Stack, Shared, Gains, Gains, int>;
using Unlocked = nb::call_guard<nb::gil_scoped_release>;

void pack(Matrix* self, std::shared_ptr<Cpu> cpu, const std::vector<RawRows>& parts, Format format,
          Gains bias) {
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

Gains row(const Matrix& matrix, int output) {
  require(output >= 0 && output < matrix.outputs(), "the matrix has no such output");
  Gains weights(matrix.inputs());
  matrix.unpack(output, weights.data());
  return weights;
}

void assemble(Model* self, std::shared_ptr<Cpu> cpu, std::shared_ptr<KvStore> store,
              Shared embedding, const std::vector<LayerParts>& layers, Gains final_norm,
              Shared head, Gains frequencies, float amplitude, float epsilon) {
  Weights weights{embedding, head, {}, final_norm, frequencies, amplitude, epsilon};
  for (const auto& [attention_norm, qkv, output, mlp_norm, gate_up, down, query_norm, key_norm,
                    window] : layers) {
    require(output && down, "a layer lacks a matrix");
    weights.layers.push_back(
        {attention_norm, mlp_norm, qkv, gate_up, output, down, query_norm, key_norm, window});
  }
  new (self) Model(std::move(cpu), std::move(weights), std::move(store));
}

Logits forward(Model& model,
               std::vector<std::tuple<Indices, Indices, Indices, Indices, int, int, int>> batch) {
  std::vector<Span> spans;
  size_t rows = 0;
  for (auto& [tokens, positions, slots, pages, wanted, fork, reach] : batch) {
    spans.push_back({std::move(tokens), std::move(positions), std::move(slots), std::move(pages),
                     wanted, fork, reach});
    rows += wanted;
  }
  std::unique_ptr<float[]> logits;
  {
    nb::gil_scoped_release unlocked;
    logits = model.forward(spans);
  }
  nb::capsule owner(logits.get(), [](void* data) noexcept { delete[] static_cast<float*>(data); });
  return Logits(logits.release(), {rows, size_t(model.logits_stride())}, owner);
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
  nb::class_<KvStore>(m, "KvStore").def(nb::init<int, int, int, int>());
  nb::class_<Matrix>(m, "Matrix")
      .def("__init__", pack)
      .def("quantise", quantise, Unlocked())
      .def("row", row)
      .def("product", &Matrix::product)
      .def_prop_ro("bytes", &Matrix::bytes)
      .def("stream", &Matrix::stream, Unlocked());
  nb::class_<Model>(m, "Model").def("__init__", assemble).def("forward", forward);
}
