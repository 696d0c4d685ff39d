#include "fuzz/targets.h"

#include <ATen/ATen.h>
#include <unistd.h>

#include "compress/layer/pattern.h"
#include "distributed/pipeline/schedule.h"
#include "domains/caching/replay/trace.h"
#include "domains/language/chat/conversations.h"
#include "domains/language/chat/rewards.h"
#include "domains/language/images/image_processor.h"
#include "domains/language/inference/questions.h"
#include "domains/language/jinja/template.h"
#include "domains/language/model/config.h"
#include "domains/language/plan/cluster.h"
#include "domains/language/serving/tool_calls.h"
#include "domains/language/text/corpus.h"
#include "domains/language/text/token_files.h"
#include "domains/language/tokenizer/detokenizer.h"
#include "domains/language/tokenizer/tokenizer.h"
#include "domains/pde/search/with_unknowns.h"
#include "domains/pde/splines/spline.h"
#include "domains/tabular/examples.h"
#include "domains/tabular/labels.h"
#include "io/arrays/arrays.h"
#include "io/meshes/surface.h"
#include "io/tensors/checkpoint.h"
#include "io/tensors/packed_file.h"
#include "io/tensors/safetensors_writer.h"
#include "io/toml.h"
#include "ops/packed/coded_panels.h"
#include "ops/packed/panel_product.h"
#include "train/config/train_config.h"
#include "train/run/run_folder.h"
#include "tuning/cost_model.h"

namespace palmette::testing {
namespace {

using namespace std::string_literals;

void safetensors(const std::string& bytes) { io::parse_safetensors_header(bytes, std::ssize(bytes) + 8 + 20, "fuzz"); }

/// For readers that take a path.
struct OnDisk {
  OnDisk(const std::string& bytes, const std::string& name)
      : path(fs::temp_directory_path() / fmt::format("palmette-fuzz-{}-{}", ::getpid(), name)) {
    File(path, File::Mode::kReplace).write(0, bytes.data(), std::ssize(bytes));
  }
  ~OnDisk() { fs::remove(path); }

  fs::path path;
};

void shard(const std::string& bytes) {
  std::ignore = language::TokenFiles({OnDisk(bytes, "a.bin").path}).fingerprint();
}

void trace(const std::string& bytes, const caching::TraceOptions& options = {.sized = true}) {
  caching::read_trace(OnDisk(bytes, "trace").path, options, nullptr, [](std::span<caching::TraceRequest>, double) {});
}

std::string tuning_sample() {
  tuning::CostModel model;
  model.sites[ops::Site::kMasked] = {
      .hidden = std::vector<float>(6 * 17 * 24), .out = std::vector<float>(6 * 25 * 2), .margins = {0, 0}};
  return model.to_json().dump(1);
}

std::string checkpoint_sample() {
  const OnDisk file("", "checkpoint");
  io::write_checkpoint(file.path, {{"a", at::ones({2, 2})}, {"b", at::ones({}, at::kLong)}}, {{"step", 1}});
  return read_file(file.path, 1 << 20);
}

void run_config(const std::string& bytes) {
  io::parse_override("fuzz", bytes);
  std::ignore = training::TrainPlan(io::parse_toml(bytes, "fuzz"), {});
}

void array(const std::string& bytes) { std::ignore = io::ArrayFile({}, OnDisk(bytes, "array").path).table().all(); }

void samples(const std::string& bytes) {
  const TaskSetup setup{.settings = {{"task.incomplete_rows", "drop"}}, .device = at::kCPU};
  const Options task = training::section("task", tabular::example_options(), setup);
  const io::ArrayFile file({}, OnDisk(bytes, "samples").path, {}, tabular::sample_table_kind(task));
  std::ignore = tabular::Classes(tabular::ExampleReader(task, setup).read(file, nullptr).labels, task);
}

void conversation(const std::string& bytes) {
  const io::Json record = io::parse_json(bytes, "fuzz");
  io::FieldAudit audit({}, "fuzz");
  io::RecordFields fields(record, audit, [&] { return io::OrderedJson(record); });
  const language::Conversation read = language::parse_conversation(
      fields, record.contains("chosen") ? language::RecordUse::kPairs : language::RecordUse::kAnswers, true);
  for (const char* name : {"click", "exact"}) {
    const language::Reward reward(name, {});
    reward(read.turns.back().text, {}, io::Json::parse(reward.facts_of(fields, read)));
  }
  fields.finish();
}

void image_processor(const std::string& bytes) {
  io::reading("fuzz", [&] {
    const language::ImageProcessor processor(io::parse_json(bytes, "fuzz"));
    if (processor.tile_size() < 64 && processor.tiling(3, 2).tiles() < 64)
      std::ignore = processor.tiles({3, 2, std::vector<uint8_t>(18)});
  });
}

/// A zip file that holds an empty a.npy.
std::string archive_sample() {
  const std::string entry = "\x14"s + std::string(21, '\0') + "\5\0\0\0"s;
  return "PK\3\4" + entry + "a.npyPK\1\2\x14\0"s + entry + std::string(14, '\0') +
         "a.npyPK\5\6\0\0\0\0\1\0\1\0\x33\0\0\0\x23\0\0\0\0\0"s;
}

void formula(const std::string& bytes) {
  pde::Scope scope{{"x", "y"}, {{"u", pde::symbol({pde::Symbol::Kind::kField, 0})}}};
  pde::Geometry geometry({0, 0}, {1, 1}, 2, {});
  geometry.offer_shapes(scope);
  const pde::Expression e = pde::parse_statement(bytes, scope, "fuzz").residual();
  pde::Evaluator()(pde::differentiated(e, 0), [](const pde::Symbol&) { return at::ones({2}, at::kDouble); });
  if (e->fitted) return;
  geometry.keep_only(e);
  std::ignore = geometry.contains(geometry.boundary(4, 0, nullptr).points);
}

/// The numbers are a byte each.
void stored_series(const std::string& bytes) {
  const pde::Space space(Options("task", {text_option("domain.t", "")}, {{"task.domain.t", "0\n2"}}));
  const at::Tensor numbers = at::tensor(std::vector<double>(bytes.begin(), bytes.end()), at::kDouble);
  std::ignore = pde::stored_expansion(space, pde::WithUnknowns::kTensor, numbers)
                    ->values({space.scope.names.at("u")}, space.geometry().interior(4, 0));
}

void stored_spline(const std::string& bytes) {
  const pde::Spline spline =
      pde::Spline::from_stored(at::tensor(std::vector<double>(bytes.begin(), bytes.end()), at::kDouble), 1, 1);
  std::ignore = spline.at(pde::values_of_all(1), at::linspace(-3, 9, 7, at::kDouble).unsqueeze(0));
}

void mesh(const std::string& bytes) {
  const at::Tensor facets = io::parse_surface(bytes, "fuzz").facets;
  const std::vector<double> lower(facets.size(1), 0), upper(facets.size(1), 1);
  pde::Geometry geometry(lower, upper, facets.size(1), {});
  geometry.keep_only(geometry.add_body(facets, true));
  std::ignore = geometry.contains(at::full({facets.size(1), 1}, 0.2, at::kDouble));
}

void corpus(const std::string& bytes, const std::string& name) {
  const OnDisk file(bytes, name);
  language::stream_corpus({file.path}, [](const language::Passage&) {}, 16);
  language::read_corpus({file.path});
  language::read_prompts({file.path});
}

/// Every kernel reads each matrix, from copies of its parts so that a sanitizer sees where they end.
void packed(const std::string& bytes) {
  const auto copy = std::make_shared<std::vector<char>>(bytes.begin(), bytes.end());
  const io::PackedFile file({copy, copy->data()}, std::ssize(bytes), "fuzz");
  for (const auto& [name, matrix] : file.matrices()) {
    ops::PanelMatrix::Parts parts = matrix.panels.parts();
    for (at::Tensor* part : {&parts.values, &parts.masks, &parts.offsets, &parts.negative_zeros, &parts.scales,
                             &parts.steps, &parts.levels, &parts.input_scales, &parts.leading}) {
      if (part->defined()) *part = part->clone();
    }
    const ops::PanelMatrix panels(parts);
    std::ignore = panels.unpack(parts.outputs / 2, parts.outputs / 2 + 1);
    if (panels.is_coded() && parts.masks.defined()) std::ignore = ops::spread_codes(parts);
    for (const auto kernel : {ops::Kernel::kFused, ops::Kernel::kDense, ops::Kernel::kSparse}) {
      ops::multiply(at::ones({2, panels.unpack().size(1)}), panels, {}, kernel);
    }
  }
}

/// The transposed matrix gets masks, and the other two tiers.
ops::PanelMatrix as_codes(const io::MatrixName& name, const at::Tensor& w) {
  const at::Tensor codes = at::eye(w.size(0), 64, at::kByte);
  return ops::pack_codes({w.size(1), name.transposed ? codes : codes.slice(0, 64), at::arange(4),
                          at::ones({w.size(0), 1}, at::kChar), at::ones({w.size(0), 1}), at::ones({64}),
                          name.transposed ? 64 : 0, name.transposed ? at::Tensor() : codes.slice(0, 0, 64)});
}

/// A sparse matrix of two panels, a dense one, and a vector. Bytes stand for codes.
std::string packed_sample(std::optional<at::ScalarType> type) {
  const fs::path path = fs::temp_directory_path() / fmt::format("palmette-fuzz-{}.safetensors", ::getpid());
  io::SafetensorsWriter writer(path, 200);
  writer.add("a", (-at::eye(7, 70)).to(at::kBFloat16));
  writer.add("b", at::ones({66, 2}, at::kHalf));
  writer.add("c", at::ones({2}, at::kHalf));
  writer.finish(nullptr);
  std::vector<File> shards;
  shards.emplace_back(path, File::Mode::kRead);
  fs::remove(path);
  const std::vector<io::MatrixName> matrices = {{"a", true}, {"b"}};
  type == at::kByte ? io::PackedFileWriter(shards, matrices, {}).write(path, as_codes, nullptr)
                    : io::write_packed_file(path, shards, matrices, type, {}, nullptr);
  std::string bytes = read_file(path, 1 << 20);
  fs::remove(path);
  return bytes;
}

void detokenizer(const std::string& bytes) {
  const io::Json json = io::parse_json(bytes, "fuzz");
  const auto table = io::reading("fuzz", [&] { return language::Detokenizer(json); });
  language::Detokenizer::Stream stream(table);
  for (const int64_t id : {0, 1, 2, 1, 1, 3, 4}) stream.push(id);
}

void tokenizer(const std::string& bytes) {
  const io::Json json = io::parse_json(bytes, "fuzz");
  io::reading("fuzz", [&] { return language::Tokenizer(json).encode(" ab <s> abab 12 e\u0301\n\U0001F333"); });
}

/// One triangle. Each node is its number and three doubles.
std::string binary_mesh_sample() {
  const std::string zero(8, '\0'), one = "\0\0\0\0\0\0\xF0\x3F"s;
  return "$MeshFormat\n2.2 1 8\n\1\0\0\0\n$EndMeshFormat\n$Nodes\n3\n\1\0\0\0"s + zero + zero + zero + "\2\0\0\0"s +
         one + zero + zero + "\3\0\0\0"s + zero + one + zero +
         "\n$EndNodes\n$Elements\n1\n\2\0\0\0\1\0\0\0\0\0\0\0\1\0\0\0\1\0\0\0\2\0\0\0\3\0\0\0\n$EndElements\n"s;
}

void chat_template(const std::string& bytes) {
  const auto variables =
      io::OrderedJson::parse(R"({"m":[{"role":"user","content":" a,é "},{"role":"x","n":[1,2.5,null]}]})");
  std::ignore = jinja::Template(bytes).render(variables, {}, 1 << 20);
}

void tool_calls(const std::string& bytes) {
  language::CallReader reader({"f"});
  std::ignore = reader.add(bytes.substr(0, bytes.size() / 2), false);
  std::ignore = reader.add(bytes.substr(bytes.size() / 2), true);
  require(!reader.calls.empty(), "it stays text");
}

void config(const std::string& bytes) {
  const io::Json json = io::parse_json(bytes, "fuzz");
  io::reading("fuzz", [&] { return language::parse_config(json); });
}

}  // namespace

const std::vector<FuzzTarget>& fuzz_targets() {
  static const std::vector<FuzzTarget> kTargets = {
      {"safetensors", safetensors,
       R"({"a":{"dtype":"F16","shape":[2,3],"data_offsets":[8,20]},"b":{"dtype":"I64","shape":[],"data_offsets":[0,8]}})"},
      {"text", [](const std::string& bytes) { corpus(bytes, "a.txt"); }, "\xFF\xFEh\0i\0\r\0\n\0\x3C\xD8\x33\xDF"s},
      {"jsonl", [](const std::string& bytes) { corpus(bytes, "a.jsonl"); },
       "{\"text\":\"a\\n\",\"id\":[1,NaN,-Infinity]}\r\n\n{\"Text\":\"b\"}\n"},
      {"csv", [](const std::string& bytes) { corpus(bytes, "a.csv"); },
       "Title\nid;text\n1;\"a;\"\"b\"\"\nc\"\n;\n2; d\n"},
      {"tokenizer", tokenizer,
       R"({"added_tokens":[{"id":4,"content":"<s>","lstrip":true,"rstrip":true,"single_word":true,"normalized":true}],
"normalizer":{"type":"Sequence","normalizers":[{"type":"NFC"},{"type":"Prepend","prepend":"a"},
{"type":"Replace","pattern":{"String":"b"},"content":"ab"}]},
"pre_tokenizer":{"type":"Sequence","pretokenizers":[{"type":"Digits"},{"type":"Metaspace","replacement":"_"},
{"type":"Split","pattern":{"Regex":"\\s+|[ab]+"},"behavior":"Isolated"},{"type":"ByteLevel"}]},
"post_processor":{"type":"TemplateProcessing","single":[{"SpecialToken":{"id":"s"}},{"Sequence":{}}],
"special_tokens":{"s":{"ids":[4]}}},"model":{"vocab":{"a":0,"b":1,"ab":2,"abab":3,"<0x31>":5},
"merges":["a b",["ab","ab"]],"unk_token":"b","byte_fallback":true}})"},
      {"packed", packed, packed_sample(std::nullopt)},
      {"packed int8", packed, packed_sample(at::kChar)},
      {"packed codes", packed, packed_sample(at::kByte)},
      {"detokenizer", detokenizer,
       R"({"decoder":{"type":"Sequence","decoders":[{"type":"Replace","pattern":{"String":"_"},"content":" "},
{"type":"ByteLevel"},{"type":"ByteFallback"},{"type":"Fuse"},{"type":"Strip","content":" ","start":1}]},
"added_tokens":[{"id":3,"content":"<s>","special":true}],"model":{"vocab":{"_a":0,"<0xE2>":1,"\u0120":2}}})"},
      {"questions",
       [](const std::string& bytes) {
         io::FieldAudit audit({}, "fuzz");
         language::read_questions(OnDisk(bytes, "a.jsonl").path, {}, audit);
       },
       R"({"question":"a","choices":["b",2],"answer":1}
{"ctx":"a","choices":{"text":["b","c"],"label":["1","2"]},"answerKey":"B"})"},
      {"config", config,
       R"({"model_type":"idefics3","scale_factor":2,"text_config":{"num_hidden_layers":1},
"vision_config":{"num_hidden_layers":1,"patch_size":4}})"},
      {"text config", config,
       R"({"model_type":"qwen2","num_hidden_layers":2,"hidden_size":16,"num_attention_heads":2,"num_key_value_heads":1,
"use_sliding_window":true,"layer_types":["full_attention","sliding_attention"],"eos_token_id":[1],
"rope_scaling":{"type":"yarn","factor":4.0,"beta_fast":32}})"},
      {"mixture config", config,
       R"({"model_type":"qwen3_moe","num_hidden_layers":2,"num_experts":4,"num_experts_per_tok":2,"mlp_only_layers":[0]})"},
      {"gemma config", config,
       R"({"model_type":"gemma3_text","num_hidden_layers":2,"rope_scaling":{"rope_type":"linear","factor":8},
"rope_parameters":{"full_attention":{},"sliding_attention":{"rope_theta":10}}})"},
      {"template", chat_template,
       R"({% macro f(a, b=[1]) %}{{ a|tojson(indent=1) ~ b[-1:] }}{% endmacro %}{% set s = namespace(n=0) %}
{%- for x in m[::-1] if x.role is string %}{% set s.n = s.n + loop.index ** 2 // 3 % 5 %}{% generation %}
{{- x.get('content', "\u00e9").strip().split(',')|join('-')|upper if not loop.first else f(x) }}{% endgeneration %}
{% else %}{# c #}{% endfor -%} {{ '%s' % s.n }}{{ m|selectattr('role', 'in', ('x',))|map(attribute='n')|list * 2 }})"},
      {"tool calls", tool_calls, R"(a <tool_call>{"name":"f","arguments":{"b":[1]}}</tool_call>)"},
      {"record with tools", conversation,
       R"({"box":[0,0,3,3],"tools":[{"function":{"name":"f"}}],"messages":[{"role":"user","content":"a"},{"role":"assistant",
"tool_calls":[{"function":{"name":"f","arguments":"{}"}}]},{"role":"tool","content":"b"},{"role":"assistant","content":"c"}]})"},
      {"shard", shard, "\x88\xD8\x34\x01\x01\0\0\0\x02\0\0\0"s + std::string(1016, '\0')},
      {"checkpoint", [](const std::string& bytes) { io::Checkpoint(OnDisk(bytes, "checkpoint").path); },
       checkpoint_sample()},
      {"metrics", [](const std::string& bytes) { training::parse_metrics(bytes, "fuzz"); },
       "{\"step\":1,\"loss\":NaN}\r\n{\"step\":2,\"lo"},
      {"toml", run_config,
       "[optimizer]\nname = 'shampoo'\nlr = 1e-3\n[train]\nschedule = \"steps\"\nmilestones = [0.5, 0.75]\nsteps = "
       "1_000\n"},
      {"formula", formula,
       "d(u*u_x, y) + sum(k, 1, 2, sin(k*x)^-2) = where(0 < y <= 1 and not y = 2, laplace(u), 1e-3) on x > 0"},
      {"shape", formula, "domain - ball(0.5, 0.5, 0.1) + box(0, 1, 0, 2)*polygon(0, 0, 1, 0, 0, 1)"},
      {"series", stored_series, "\0\0\1\1\5\7\1\2\0\3"s},
      {"spline", stored_spline, "\2\0\2\0\1\3\5\7\1\2"s},
      {"stl", mesh,
       "solid a\nfacet normal 0 0 1\nouter loop\nvertex 0 0 0\nvertex 1 0 0\nvertex 0 1 0\nendloop\nendfacet\n"
       "facet normal 0 0 1\nouter loop\nvertex 0 0 0\nvertex 0 1 0\nvertex 1 0 0\nendloop\nendfacet\nendsolid a\n"},
      {"msh 2", mesh,
       "$MeshFormat\n2.2 0 8\n$EndMeshFormat\n$PhysicalNames\n1\n1 7 \"a\"\n$EndPhysicalNames\n$Nodes\n3\n1 0 0 0\n2 1 "
       "0 0\n3 0 1 0\n"
       "$EndNodes\n$Elements\n2\n1 1 2 7 1 1 2\n2 2 2 0 1 1 2 3\n$EndElements\n"},
      {"msh 4", mesh,
       "$MeshFormat\n4.1 0 8\n$EndMeshFormat\n$Entities\n0 0 1 0\n1 0 0 0 1 1 0 1 5 0\n$EndEntities\n$Nodes\n1 3 1 "
       "3\n2 1 0 3\n1\n2\n3\n"
       "0 0 0\n1 0 0\n0 1 0\n$EndNodes\n$Elements\n1 1 1 1\n2 1 2 1\n1 1 2 3\n$EndElements\n"},
      {"msh 2, binary", mesh, binary_mesh_sample()},
      {"table", array, "Title\n# note\nx;\"y\"\n1,5;2\n\n-3e2;4\n"},
      {"trace", [](const std::string& bytes) { trace(bytes); },
       "Title;;\n# a\n\"Obj id\";op;size\r\n1;\"a;\";2\n\n7;b;1e3\n"},
      {"trace of ids", [](const std::string& bytes) { trace(bytes, {}); }, "a b\nc\n1\n2\n3\n4\n"},
      {"trace with predictions", [](const std::string& bytes) { trace(bytes, {.id_column = "b", .next_column = "1"}); },
       "# time b\n1  x\n-1\ty\n"},
      {"records", [](const std::string& bytes) { trace(bytes); },
       std::string(15, '\0') + '\1' + std::string(8, '\xFF')},
      {"zstd", [](const std::string& bytes) { trace(bytes, {}); },
       "\x28\xB5\x2F\xFD\x20\x04\x21\0\0"
       "1\n2\n"s},
      {"tuning", [](const std::string& bytes) { tuning::CostModel(io::parse_json(bytes, "fuzz")); }, tuning_sample()},
      {"npy", array, io::npy_bytes(at::ones({2, 2}))},
      {"idx", array, "\0\0\x0B\2\0\0\0\2\0\0\0\1abcd"s},
      {"npz", [](const std::string& bytes) { io::ArrayFile({}, OnDisk(bytes, "a.npz").path); }, archive_sample()},
      {"samples", samples,
       "Id;Label;a [m];b\n;-;(m);kg\n1;#1 grade;1.272;0,5\n2;NA;864;\n3;007;1 234,5;true\nTotal;;3;4\n"},
      {"order",
       [](const std::string& bytes) {
         distributed::make_schedule(
             {.name = "custom", .ranks = 2, .micro_batches = 2, .order = {"F0 F1 B0 B1", bytes}});
       },
       "F0, I0 1f1 W0 1B1"},
      {"cluster", [](const std::string& bytes) { language::parse_cluster(io::parse_toml(bytes, "fuzz")); },
       "[devices.a]\ncount = 4\nper_node = 2\nmemory_gb = 8\ntflops = 1.5\nnetwork_gbit = 1\n[devices.b]\nmemory_gb = "
       "1\n[links]\nbetween_gbit = 0.1\n"},
      {"conversation", conversation,
       R"({"prompt":[{"role":"user","content":[{"type":"image"},{"type":"text","text":"a"}]}],"chosen":"1,2.5",
"rejected":[{"from":"gpt","value":"b"}],"images":[{"path":"a"}],"box":[0,0,3,3]})"},
      {"image", [](const std::string& text) { io::decode_image(io::from_base64(text), 4096); },
       io::to_base64(io::png_bytes({2, 2, std::vector<uint8_t>(12)}))},
      {"processor", image_processor,
       R"({"size":{"longest_edge":9},"max_image_size":{"longest_edge":4},"resample":3,"image_std":[1,1,2]})"},
      {"pattern",
       [](const std::string& bytes) { compress::Pattern::parse(bytes, std::nullopt, compress::Scope::kRow); }, "2:4"}};
  return kTargets;
}

}  // namespace palmette::testing
