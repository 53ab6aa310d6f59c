//! Checkpoints in memory. The fixtures' configs, names and shapes were saved by transformers.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use half::{bf16, f16};
use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use super::{read_json, repository};

pub const FAMILIES: [&str; 34] = [
    "llama",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "qwen3_next",
    "qwen3_vl",
    "qwen3_vl_moe",
    "qwen3_5_text",
    "qwen3_5",
    "qwen3_5_moe_text",
    "qwen3_5_moe",
    "mistral",
    "ministral3",
    "mistral3",
    "mistral3_small",
    "phi3",
    "mixtral",
    "granitemoe",
    "deepseek_v3",
    "deepseek_v32",
    "glm4_moe",
    "glm_moe_dsa",
    "minimax_m2",
    "gemma2",
    "gemma3_text",
    "gemma3",
    "gemma4_text",
    "gemma4",
    "llama4_text",
    "llama4",
    "kimi_k25",
    "deepseek_v4",
    "nemotron_h",
    "gpt_oss",
];
const SHARDS: usize = 3;
const EXPERT_TABLE: &str = "tid2eid";

#[derive(Clone, Debug, PartialEq)]
pub struct Tensor {
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub data: Vec<u8>,
}

impl Tensor {
    pub fn new(dtype: Dtype, shape: &[usize], values: impl IntoIterator<Item = f32>) -> Self {
        let values = values.into_iter().take(shape.iter().product());
        let data = match dtype {
            Dtype::BF16 => values.flat_map(|value| bf16::from_f32(value).to_le_bytes()).collect(),
            Dtype::F16 => values.flat_map(|value| f16::from_f32(value).to_le_bytes()).collect(),
            _ => values.flat_map(f32::to_le_bytes).collect(),
        };
        Self { dtype, shape: shape.to_vec(), data }
    }

    /// The generator of `tests/conformance/forward.py`.
    pub fn noise(name: &str, shape: &[usize], centre: f32, spread: f32) -> Self {
        if name.ends_with(EXPERT_TABLE) {
            return Self::expert_table(shape);
        }
        let values = (0..).map(|index: u64| {
            let mut state = seed_of(name).wrapping_add(index.wrapping_mul(0x9E37_79B9_7F4A_7C15));
            for (shift, factor) in [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB)] {
                state = (state ^ state >> shift).wrapping_mul(factor);
            }
            centre + (f32::from((state >> 48) as u16) - f32::from((state >> 32) as u16)) / 32768.0 * spread
        });
        Self::new(Dtype::BF16, shape, values)
    }

    /// That of `tests/conformance/tiny.py`.
    fn expert_table(shape: &[usize]) -> Self {
        let experts = (0..shape[0]).flat_map(|id| (0..shape[1]).map(move |choice| (id + choice) as i64 % 4));
        Self { dtype: Dtype::I64, shape: shape.to_vec(), data: experts.flat_map(i64::to_le_bytes).collect() }
    }

    /// Changes each value, given its index.
    pub fn map(&mut self, change: impl Fn(usize, f32) -> f32) {
        *self = Self::new(
            self.dtype,
            &self.shape,
            self.values().into_iter().enumerate().map(|(index, value)| change(index, value)),
        );
    }

    /// Bell-shaped values that depend on the name, with a spread that varies from block to block.
    pub fn random(name: &str, shape: &[usize]) -> Self {
        if name.ends_with(EXPERT_TABLE) {
            return Self::expert_table(shape);
        }
        let mut state = seed_of(name);
        let columns = shape.last().copied().unwrap_or(1);
        let values = (0..).map(|index: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            let noise = f32::from((state >> 48) as u16) - f32::from((state >> 32) as u16);
            noise * 1e-6 * (1 + (index / columns / 128 + 2 * (index % columns / 128)) % 5) as f32
        });
        Self::new(Dtype::BF16, shape, values)
    }
}

fn seed_of(name: &str) -> u64 {
    name.bytes().fold(1, |state, byte| state.wrapping_mul(1_099_511_628_211) ^ u64::from(byte))
}

/// The cases of `tests/conformance/forward.py`.
pub fn forward_cases() -> Vec<String> {
    let files = super::files_of(repository("tests/fixtures/forward"));
    assert!(files.len() >= FAMILIES.len(), "every family has a case");
    files.keys().map(|file| file.replace(".safetensors", "")).collect()
}

/// Those for slow tests. Each that is left out has only parts that another has, with or without a wrapper.
pub fn distinct_cases() -> Vec<String> {
    let repeats = [
        "qwen3_vl",
        "qwen3_5_text",
        "qwen3_5_moe_text",
        "mistral",
        "ministral3",
        "mistral3_small",
        "glm_moe_dsa",
        "llama4_text",
        "kimi_k25",
    ];
    forward_cases().into_iter().filter(|case| !repeats.contains(&case.as_str())).collect()
}

/// vLLM's class does not follow one case's rotary setting.
pub fn engine_for(model: &Model) -> &'static str {
    if model.config["rope_interleave"] == false { "--engine sglang" } else { "" }
}

/// transformers' logits for a case, as a logits file.
pub fn forward_fixture(case: &str) -> String {
    repository(&format!("tests/fixtures/forward/{case}.safetensors")).display().to_string()
}

pub fn read_tensors(path: impl AsRef<Path>) -> BTreeMap<String, Tensor> {
    let bytes = fs::read(path).unwrap();
    let file = SafeTensors::deserialize(&bytes).unwrap();
    let own =
        |view: TensorView| Tensor { dtype: view.dtype(), shape: view.shape().to_vec(), data: view.data().to_vec() };
    file.iter().map(|(name, view)| (name.to_owned(), own(view))).collect()
}

#[derive(Clone, Debug, PartialEq)]
pub struct Model {
    pub config: Value,
    pub tensors: BTreeMap<String, Tensor>,
}

impl Model {
    /// Under the names that the family is published with.
    pub fn of(family: &str) -> Self {
        Self::fixture(family, "published")
    }

    /// `names` is `published` or `in_memory`.
    pub fn fixture(family: &str, names: &str) -> Self {
        let fixture = read_json(repository(&format!("tests/fixtures/families/{family}.json")));
        let mut model = Self { config: fixture["config"].clone(), tensors: BTreeMap::new() };
        let shapes: BTreeMap<String, Vec<usize>> = serde_json::from_value(fixture[names].clone()).unwrap();
        shapes.iter().for_each(|(name, shape)| model.add(name, shape));
        model
    }

    /// The model of a [`forward_fixture`], whose activations are of a trained model's size.
    pub fn lively(case: &str) -> Self {
        let (_, header) = SafeTensors::read_metadata(&fs::read(forward_fixture(case)).unwrap()).unwrap();
        let model: Value = serde_json::from_str(&header.metadata().as_ref().unwrap()["model"]).unwrap();
        let recipes: BTreeMap<String, (Vec<usize>, f32, f32)> =
            serde_json::from_value(model["tensors"].clone()).unwrap();
        let tensors = recipes
            .iter()
            .map(|(name, (shape, centre, spread))| (name.clone(), Tensor::noise(name, shape, *centre, *spread)));
        Self { config: model["config"].clone(), tensors: tensors.collect() }
    }

    /// Such activations in the model of [`Self::of`], which has no setting that an engine would not follow.
    pub fn lively_and_plain(family: &str) -> Self {
        let mut model = Self::of(family);
        for (name, tensor) in &mut model.tensors {
            let centre = if tensor.shape.len() == 1 { 1.0 } else { 0.0 };
            *tensor = Tensor::noise(name, &tensor.shape, centre, 0.05);
        }
        model
    }

    pub fn tensor(&mut self, name: &str) -> &mut Tensor {
        self.tensors.get_mut(name).unwrap_or_else(|| panic!("no {name}"))
    }

    /// A Qwen3-MoE with any number of experts of any width.
    pub fn moe(experts: usize, width: usize) -> Self {
        let mut model = Self::of("qwen3_moe");
        model.tensors.retain(|name, _| !name.contains(".mlp."));
        for key in ["num_experts", "num_local_experts"] {
            model.config[key] = experts.into();
        }
        model.config["moe_intermediate_size"] = width.into();
        for layer in 0..2 {
            model.add(&format!("model.layers.{layer}.mlp.gate.weight"), &[experts, 256]);
            for (expert, part) in (0..experts).flat_map(|expert| ["gate", "up", "down"].map(|part| (expert, part))) {
                let shape = if part == "down" { [256, width] } else { [width, 256] };
                model.add(&format!("model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"), &shape);
            }
        }
        model
    }

    /// A one-layer Llama of any sizes.
    pub fn llama(hidden: usize, [heads, kv_heads, head_size]: [usize; 3], width: usize) -> Self {
        let config = json!({
            "model_type": "llama", "hidden_size": hidden, "intermediate_size": width, "num_hidden_layers": 1, "vocab_size": 8,
            "num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_size, "tie_word_embeddings": true,
        });
        let mut model = Self { config, tensors: BTreeMap::new() };
        model.add("model.embed_tokens.weight", &[8, hidden]);
        for norm in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"] {
            model.add(&format!("model.{norm}.weight"), &[hidden]);
        }
        let queries = heads * head_size;
        let keys = kv_heads * head_size;
        for (name, rows) in [
            ("self_attn.q", queries),
            ("self_attn.k", keys),
            ("self_attn.v", keys),
            ("mlp.gate", width),
            ("mlp.up", width),
        ] {
            model.add(&format!("model.layers.0.{name}_proj.weight"), &[rows, hidden]);
        }
        model.add("model.layers.0.self_attn.o_proj.weight", &[hidden, queries]);
        model.add("model.layers.0.mlp.down_proj.weight", &[hidden, width]);
        model
    }

    pub fn add(&mut self, name: &str, shape: &[usize]) {
        self.tensors.insert(name.to_owned(), Tensor::random(name, shape));
    }

    /// Adds the multi-token-prediction layer that DeepSeek, GLM and Qwen publish and transformers omits.
    pub fn with_mtp(mut self) -> Self {
        let deepseek = !self.config["model_type"].as_str().unwrap().starts_with("qwen");
        let (root, layer) = if deepseek { ("model.layers.2.", "model.layers.2.") } else { ("mtp.", "mtp.layers.0.") };
        for (name, tensor) in self.unstacked().tensors {
            if let Some((_, within)) = name.split_once("model.layers.1.") {
                self.add(&format!("{layer}{within}"), &tensor.shape);
            }
        }
        let norms = if deepseek {
            ["enorm", "hnorm", "shared_head.norm"]
        } else {
            ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
        };
        norms.iter().for_each(|norm| self.add(&format!("{root}{norm}.weight"), &[256]));
        self.add(&format!("{root}{}.weight", if deepseek { "eh_proj" } else { "fc" }), &[256, 512]);
        if deepseek {
            self.config["num_nextn_predict_layers"] = 1.into();
            ["embed_tokens", "shared_head.head"]
                .iter()
                .for_each(|name| self.add(&format!("{root}{name}.weight"), &[128, 256]));
        }
        self
    }

    /// With a tensor for each matrix of stacked experts. Qwen3-VL and Llama 4 are published with them as `[in, out]`.
    pub fn unstacked(&self) -> Self {
        let mut model = self.clone();
        let family = self.config["model_type"].as_str().unwrap_or_default();
        let is_stack = |name: &str| family != "gpt_oss" && name.contains(".experts.") && name.ends_with("_proj");
        for (name, stack) in self.tensors.iter().filter(|(name, _)| is_stack(name)) {
            let (module, leaf) = name.rsplit_once('.').unwrap();
            let parts = if leaf == "down_proj" { &["down"][..] } else { &["gate", "up"] };
            let [experts, first, second] = stack.shape[..] else { panic!("{name} is no stack") };
            let is_transposed = family == "qwen3_vl_moe" || family.starts_with("llama4");
            let [all_rows, columns] = if is_transposed { [second, first] } else { [first, second] };
            let rows = all_rows / parts.len();
            let values = stack.values();
            for (expert, (index, part)) in
                (0..experts).flat_map(|e| parts.iter().enumerate().map(move |part| (e, part)))
            {
                let value = |at: usize| {
                    let [row, column] = [index * rows + at / columns, at % columns];
                    let within = if is_transposed { column * all_rows + row } else { row * columns + column };
                    values[expert * first * second + within]
                };
                let matrix = Tensor::new(stack.dtype, &[rows, columns], (0..).map(value));
                model.tensors.insert(format!("{module}.{expert}.{part}_proj.weight"), matrix);
            }
            model.tensors.remove(name);
        }
        model
    }

    pub fn rename(&mut self, from: &str, to: &str) {
        self.tensors = std::mem::take(&mut self.tensors)
            .into_iter()
            .map(|(name, tensor)| (name.replace(from, to), tensor))
            .collect();
    }

    /// Deals the tensors out in turn, so that partners and scales never share a shard.
    pub fn save(&self, folder: &Path) {
        self.save_with(folder, |index| index % SHARDS);
    }

    pub fn save_with(&self, folder: &Path, shard_of: impl Fn(usize) -> usize) {
        fs::create_dir_all(folder).unwrap();
        fs::write(folder.join("config.json"), format!("{:#}", self.config)).unwrap();
        let count = (0..self.tensors.len()).map(&shard_of).max().unwrap() + 1;
        let mut weight_map = BTreeMap::new();
        for shard in 0..count {
            let file = format!("model-{:05}-of-{count:05}.safetensors", shard + 1);
            let names =
                self.tensors.keys().enumerate().filter(|(index, _)| shard_of(*index) == shard).map(|(_, name)| name);
            self.save_file(&folder.join(&file), |name| names.clone().any(|own| own == name));
            weight_map.extend(names.map(|name| (name, file.clone())));
        }
        fs::write(folder.join("model.safetensors.index.json"), json!({"weight_map": weight_map}).to_string()).unwrap();
    }

    pub fn save_file(&self, path: &Path, include: impl Fn(&str) -> bool) {
        let tensors = self.tensors.iter().filter(|(name, _)| include(name));
        let views = tensors
            .map(|(name, tensor)| (name, TensorView::new(tensor.dtype, tensor.shape.clone(), &tensor.data).unwrap()));
        fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
    }

    /// Reads with the safetensors crate, and requires a true index and aligned tensors.
    pub fn load(folder: &Path) -> Self {
        let index = read_json(folder.join("model.safetensors.index.json"));
        let weight_map: BTreeMap<String, String> = serde_json::from_value(index["weight_map"].clone()).unwrap();
        let mut tensors = BTreeMap::new();
        for file in weight_map.values().collect::<std::collections::BTreeSet<_>>() {
            let bytes = fs::read(folder.join(file)).unwrap();
            for (name, view) in SafeTensors::deserialize(&bytes).unwrap().iter() {
                assert_eq!(&weight_map[name], file);
                assert!(
                    (view.data().as_ptr().addr() - bytes.as_ptr().addr())
                        .is_multiple_of(view.dtype().bitsize().div_ceil(8))
                );
                tensors.insert(
                    name.to_owned(),
                    Tensor { dtype: view.dtype(), shape: view.shape().to_vec(), data: view.data().to_vec() },
                );
            }
        }
        assert_eq!(tensors.len(), weight_map.len());
        Self { config: read_json(folder.join("config.json")), tensors }
    }

    /// The modules that the config exempts from quantization.
    pub fn ignored(&self) -> Vec<&str> {
        let section = &self.config["quantization_config"];
        let list = section.get("ignore").unwrap_or(&section["modules_to_not_convert"]);
        list.as_array().unwrap().iter().map(|name| name.as_str().unwrap()).collect()
    }

    pub fn is_quantized(&self, module: &str) -> bool {
        let tensor =
            self.tensors.get(&format!("{module}.weight")).or(self.tensors.get(&format!("{module}.weight_packed")));
        let dtype = tensor.unwrap_or_else(|| panic!("no {module}")).dtype;
        dtype.bitsize() == 8 || dtype == Dtype::I32
    }
}
