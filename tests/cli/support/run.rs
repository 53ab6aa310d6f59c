//! Runs the binary in a temporary folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use super::{Model, Tensor, read_tensors};

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// Each engine's status in a report: vLLM's, SGLang's and transformers'.
pub fn statuses(report: &Value) -> String {
    let engines = report["engines"].as_array().unwrap().iter();
    Vec::from_iter(engines.map(|engine| engine["status"].as_str().unwrap())).join(" ")
}

/// A whole number in a report. A bare `value != 0` would hold for a key that is missing.
#[track_caller]
pub fn count(value: &Value) -> u64 {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count"))
}

pub fn read_json(path: impl AsRef<Path>) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

pub fn edit_json(path: impl AsRef<Path>, edit: impl FnOnce(&mut Value)) {
    let mut document = read_json(&path);
    edit(&mut document);
    fs::write(path, document.to_string()).unwrap();
}

/// In the middle of a file, leaving its size and its time as they were.
pub fn flip_a_bit(path: impl AsRef<Path>) {
    let mut bytes = fs::read(&path).unwrap();
    let modified = path.as_ref().metadata().unwrap().modified().unwrap();
    let middle = bytes.len() / 2;
    bytes[middle] ^= 1;
    fs::write(&path, bytes).unwrap();
    fs::File::open(path).unwrap().set_modified(modified).unwrap();
}

pub fn files_of(folder: impl AsRef<Path>) -> BTreeMap<String, Vec<u8>> {
    let files = walkdir::WalkDir::new(&folder).into_iter().flatten().filter(|entry| entry.path().is_file());
    files
        .map(|file| (file.path().strip_prefix(&folder).unwrap().display().to_string(), fs::read(file.path()).unwrap()))
        .collect()
}

/// A working folder. Commands run in it, and never reach a real Hub, cache or GPU.
pub struct Work {
    folder: TempDir,
    pub environment: Vec<(&'static str, String)>,
}

impl Work {
    pub fn new() -> Self {
        Self {
            folder: TempDir::new().unwrap(),
            environment: vec![("HF_HUB_OFFLINE", "1".into()), ("CUDA_VISIBLE_DEVICES", String::new())],
        }
    }

    /// With the model saved as `source`.
    pub fn with(model: &Model) -> Self {
        let work = Self::new();
        model.save(&work.path("source"));
        work
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn load(&self, name: &str) -> Model {
        Model::load(&self.path(name))
    }

    /// The names in a folder, sorted.
    pub fn names_in(&self, folder: &str) -> Vec<String> {
        let entries = fs::read_dir(self.path(folder)).unwrap();
        let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name().display().to_string()));
        names.sort();
        names
    }

    /// A shell in which `narrowcast` is the binary under test.
    pub fn shell(&self, script: &str) -> Command {
        let binaries = Path::new(env!("CARGO_BIN_EXE_narrowcast")).parent().unwrap();
        let mut command = Command::new("sh");
        command.args(["-c", script]).current_dir(self.folder.path()).env_clear().env("HF_HOME", self.path("hf"));
        command.env("PATH", format!("{}:/usr/bin:/bin", binaries.display())).envs(self.environment.clone());
        command
    }

    pub fn script(&self, script: &str) -> Run {
        let output = self.shell(script).output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Run { script: script.to_owned(), code: output.status.code(), stdout, stderr }
    }

    pub fn run(&self, arguments: &str) -> Run {
        self.script(&format!("narrowcast {arguments}"))
    }

    /// Converts, and gives the JSON report.
    #[track_caller]
    pub fn convert(&self, arguments: &str) -> Value {
        self.run(&format!("convert --json {arguments}")).json()
    }

    /// Converts `source` to a fresh `out`, and reads that.
    #[track_caller]
    pub fn converted(&self, flags: &str) -> Model {
        fs::remove_dir_all(self.path("out")).ok();
        self.convert(&format!("source out {flags}"));
        self.load("out")
    }

    /// Writes sequences of these lengths, with ids below 127 that depend on the file's name.
    pub fn write_ids(&self, name: &str, lengths: &[usize]) {
        let record = |(number, &length): (usize, &usize)| {
            let values = Tensor::noise(&format!("{name}{number}"), &[length], 63.0, 31.0).values();
            format!("{}\n", json!({"input_ids": Vec::from_iter(values.into_iter().map(|id| id as u32))}))
        };
        self.write(name, String::from_iter(lengths.iter().enumerate().map(record)));
    }

    /// A tokenizer that splits at spaces, numbers `words` from 1, and gives 0 for all others.
    pub fn add_tokenizer(&self, model: &str, words: &[&str]) {
        let vocab = BTreeMap::from_iter(["?"].iter().chain(words).zip(0..));
        let split = json!({"type": "WhitespaceSplit"});
        let lookup = json!({"type": "WordLevel", "vocab": vocab, "unk_token": "?"});
        self.write(&format!("{model}/tokenizer.json"), json!({"pre_tokenizer": split, "model": lookup}).to_string());
    }

    /// The MiB that a command asks for when it is given too little.
    #[track_caller]
    pub fn least_memory(&self, arguments: &str) -> u64 {
        let message = self.run(&format!("{arguments} --memory 1MiB")).stderr;
        let asked = message.split(" need ").nth(1).and_then(|rest| rest.split(' ').next()?.parse().ok());
        asked.unwrap_or_else(|| panic!("{message}"))
    }

    /// Verifies, requires the exit code to agree with the report, and gives that.
    #[track_caller]
    pub fn verify(&self, arguments: &str) -> Value {
        let run = self.run(&format!("verify --json {arguments}"));
        let report: Value = serde_json::from_str(&run.stdout).unwrap_or_else(|_| panic!("{run:?}"));
        assert_eq!(run.code, Some(i32::from(report["passed"] == false)), "{run:?}");
        report
    }

    /// The content of the logits file that these arguments give.
    #[track_caller]
    pub fn logits(&self, arguments: &str) -> BTreeMap<String, Tensor> {
        self.run(&format!("logits --out logits.safetensors {arguments}")).succeeds();
        read_tensors(self.path("logits.safetensors"))
    }

    /// Requires that converting `source` is refused with these words, and that nothing is left behind.
    #[track_caller]
    pub fn refuses(&self, flags: &str, words: &[&str]) {
        self.run(&format!("convert source refused {flags}")).fails_with(words);
        assert!(!self.path("refused").exists(), "{flags} left {:?}", files_of(self.path("refused")).keys());
    }
}

#[derive(Debug)]
pub struct Run {
    pub script: String,
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    #[track_caller]
    pub fn succeeds(self) -> Self {
        assert_eq!(self.code, Some(0), "{}: {}", self.script, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.succeeds().stdout).unwrap()
    }

    #[track_caller]
    pub fn fails_with(self, words: &[&str]) {
        assert_eq!(self.code, Some(2), "{}: {}", self.script, self.stderr);
        if self.script.contains("--json") {
            let document: Value = serde_json::from_str(&self.stdout).unwrap();
            assert!(self.stderr.contains(document["error"]["message"].as_str().unwrap()), "{self:?}");
        } else {
            assert_eq!(self.stdout, "", "{}", self.script);
        }
        assert!(words.iter().all(|word| self.stderr.contains(word)), "{} lacks one of {words:?}", self.stderr);
    }
}
