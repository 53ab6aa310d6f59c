//! The commands that start a server, one for each node.

use crate::outline::Outline;
use crate::{Cluster, Engine};

/// Stands in a command for the address of the first node.
pub const HEAD_NODE: &str = "HEAD_NODE";

/// How an engine is to be started.
pub struct Launch {
    /// The engine.
    pub engine: Engine,
    /// The GPUs of a pipeline stage.
    pub cluster: Cluster,
    /// Pipeline stages.
    pub pp: usize,
    /// The nodes that all the stages are on.
    pub nodes: usize,
    /// Whether the KV cache is FP8. Without a choice, it is as the engine has it.
    pub fp8_cache: Option<bool>,
    /// The longest request, if it is not the model's own limit.
    pub context: Option<usize>,
    /// The share of each GPU, if it is not the engine's default.
    pub memory_fraction: Option<f64>,
}

/// What starts a server on each of its nodes, for a checkpoint in any folder.
#[derive(Clone, Debug)]
pub struct ServeCommand {
    program: &'static str,
    flags: Vec<String>,
    /// Each node's own flags. One node has none.
    node_flags: Vec<String>,
}

impl ServeCommand {
    /// A shell command for each node, the head's first. There is none for a folder that no shell can name.
    pub fn for_nodes(&self, folder: &str, further_flags: &[String]) -> Vec<String> {
        let Some(folder) = quoted_path(folder) else { return Vec::new() };
        let command = [&[self.program.to_owned(), folder], &self.flags[..], further_flags].concat().join(" ");
        if self.node_flags.is_empty() {
            return vec![command];
        }
        self.node_flags.iter().map(|own| format!("{command} {own}")).collect()
    }
}

impl Launch {
    /// The fewest nodes of `per_node` GPUs that take equal shares of so many, as both servers require.
    pub fn nodes_for(gpus: usize, per_node: usize) -> usize {
        (gpus.div_ceil(per_node)..gpus).find(|&nodes| gpus.is_multiple_of(nodes)).unwrap_or(gpus)
    }
}

impl Outline<'_> {
    /// The command with a verdict's flags, if the engine is a server.
    pub fn command(&self, launch: &Launch, verdict_flags: &[String]) -> Option<ServeCommand> {
        let server = launch.engine.server()?;
        let case = self.case(launch.engine, launch.cluster);
        let mut flags = server.split_flags(case, launch.pp);
        flags.extend(server.run_flags(case, launch));
        if launch.fp8_cache == Some(true) {
            flags.push("--kv-cache-dtype fp8_e4m3".into());
        }
        if self.model.family.is_some_and(|family| family.needs_remote_code) {
            flags.push("--trust-remote-code".into());
        }
        flags.extend_from_slice(verdict_flags);
        let nodes = (0..launch.nodes).filter(|_| launch.nodes > 1);
        let node_flags = nodes.map(|node| server.node_flags(node, launch.nodes)).collect();
        Some(ServeCommand { program: server.program(), flags, node_flags })
    }

    /// Refuses stages and nodes that a server cannot spread the checkpoint over.
    pub fn check_launch(&self, launch: &Launch) -> Result<(), String> {
        if self.rank_files.is_some() && launch.pp > 1 {
            return Err("the rank files are for one pipeline stage".to_owned());
        }
        let Some(server) = launch.engine.server().filter(|_| launch.nodes > 1) else { return Ok(()) };
        let parallel = launch.cluster.parallel;
        let per_node = parallel.tp * launch.pp / launch.nodes;
        let straddles = |ranks: &usize| !ranks.is_multiple_of(per_node) && !per_node.is_multiple_of(*ranks);
        if let Some(ranks) = [parallel.attention_ranks(), parallel.tp].into_iter().find(straddles) {
            return Err(format!("a group of {ranks} ranks neither fits in a node of {per_node} nor fills whole nodes"));
        }
        server.check_nodes(self.case(launch.engine, launch.cluster))
    }

    /// A split, in the flags that its server has for it. That is empty for one GPU.
    pub fn split_flags(&self, engine: Engine, cluster: Cluster, pp: usize) -> String {
        engine.server().map(|server| server.split_flags(self.case(engine, cluster), pp).join(" ")).unwrap_or_default()
    }
}

/// A path as one word of a shell command, which no program takes for a flag. `None` if no printable word names it.
pub fn quoted_path(path: &str) -> Option<String> {
    // The first stands for bytes that were not UTF-8, and the shell would drop the second.
    if path.contains(char::REPLACEMENT_CHARACTER) || path.ends_with('\n') {
        return None;
    }
    let path = if path.starts_with('-') { format!("./{path}") } else { path.to_owned() };
    if !path.contains(char::is_control) {
        return shlex::try_quote(&path).ok().map(String::from);
    }
    // A terminal would act on control characters, so the shell is left to make them.
    let is_plain = |byte: &u8| byte.is_ascii_alphanumeric() || b"/._-".contains(byte);
    let spell = |byte: u8| if is_plain(&byte) { char::from(byte).to_string() } else { format!("\\{byte:03o}") };
    Some(format!("\"$(printf '{}')\"", String::from_iter(path.bytes().map(spell))))
}

/// A flag with its size, unless that is the default of 1.
pub(crate) fn size_flag(flag: &str, size: usize) -> Option<String> {
    (size > 1).then(|| format!("{flag} {size}"))
}
