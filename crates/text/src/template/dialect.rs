//! What vLLM learns from a template's source, and how it shapes the messages to suit.

use std::collections::BTreeSet;

use minijinja::machinery;
use minijinja::syntax::SyntaxConfig;
use serde_json::{Value, json};

use crate::record::chat::joined;

#[derive(Clone, Copy)]
pub(super) struct Dialect {
    /// Whether it loops over a message's content, which it then gets as a list of parts.
    reads_parts: bool,
    knows_developer: bool,
}

impl Dialect {
    pub fn of(source: &str) -> Self {
        let tree = machinery::parse(source, "", SyntaxConfig::default()).map(|tree| json!(tree)).unwrap_or_default();
        Self {
            reads_parts: loops_over_content(&tree),
            knows_developer: source.contains("\"developer\"") || source.contains("'developer'"),
        }
    }

    pub fn shape(self, messages: &[Value]) -> Vec<Value> {
        let mut shaped = messages.to_vec();
        for message in &mut shaped {
            let content = message["content"].take();
            message["content"] = if self.reads_parts && message["role"] != "tool" {
                let texts = content.as_array().map_or(std::slice::from_ref(&content), Vec::as_slice);
                texts.iter().map(|text| json!({"type": "text", "text": text})).collect()
            } else {
                joined(&content).into()
            };
        }
        if self.knows_developer || messages.iter().all(|message| message["role"] != "developer") {
            return shaped;
        }
        // The developer's messages become the system's, and those are gathered at the start.
        let is_system = |message: &Value| message["role"] == "system" || message["role"] == "developer";
        if !messages[1..].iter().any(is_system) {
            shaped[0]["role"] = "system".into();
            return shaped;
        }
        let texts = messages.iter().filter(|message| is_system(message)).map(|message| joined(&message["content"]));
        let content = Vec::from_iter(texts.filter(|text| !text.is_empty())).join("\n\n");
        shaped.retain(|message| !is_system(message));
        shaped.insert(0, json!({"role": "system", "content": content}));
        shaped
    }
}

/// Whether some loop runs over a message's content: directly, as a macro's argument, or as a variable named `content`.
fn loops_over_content(tree: &Value) -> bool {
    let lists = names_for_messages(tree);
    let loops = nodes(tree, "ForLoop");
    let over_messages = loops.iter().filter(|each| path_of(&each["iter"]).is_some_and(|path| lists.contains(&path)));
    let contents: BTreeSet<_> = over_messages.filter_map(|each| Some(path_of(&each["target"])? + ".content")).collect();
    let is_content = |expression: &Value| path_of(expression).is_some_and(|path| contents.contains(&path));
    if loops.iter().any(|each| is_content(&each["iter"])) {
        return true;
    }
    let loops_over = |scope: &Value, name: &Value| {
        let is_over_it = |each: &&Value| node(&each["iter"], "Var").is_some_and(|variable| variable["id"] == *name);
        nodes(scope, "ForLoop").into_iter().filter(is_over_it).count()
    };
    let calls = nodes(tree, "Call");
    let mut named_content_in_macros = 0;
    for definition in nodes(tree, "Macro") {
        named_content_in_macros += loops_over(definition, &"content".into());
        for call in calls.iter().filter(|call| path_of(&call["expr"]).as_deref() == definition["name"].as_str()) {
            for (position, argument) in call["args"].as_array().into_iter().flatten().enumerate() {
                let (parameter, value) = match argument.get("Kwarg") {
                    Some(keyword) => (keyword[0].clone(), &keyword[1]),
                    None => (path_of(&definition["args"][position]).into(), &argument["Pos"]),
                };
                if is_content(value) && loops_over(definition, &parameter) > 0 {
                    return true;
                }
            }
        }
    }
    loops_over(tree, &"content".into()) > named_content_in_macros
}

/// `messages`, and every variable or field of a namespace that is set to it or to a part of it.
fn names_for_messages(tree: &Value) -> BTreeSet<String> {
    let mut assignments = Vec::new();
    for assignment in nodes(tree, "Set") {
        let Some(target) = path_of(&assignment["target"]) else { continue };
        let namespace = node(&assignment["expr"], "Call").and_then(|call| call["args"].as_array());
        for field in namespace.into_iter().flatten().filter_map(|argument| argument.get("Kwarg")) {
            assignments.push((format!("{target}.{}", field[0].as_str().unwrap_or_default()), path_of(&field[1])));
        }
        assignments.push((target, path_of(&assignment["expr"])));
    }
    let mut names = BTreeSet::from(["messages".to_owned()]);
    while let Some(found) =
        assignments.iter().position(|(_, from)| from.as_ref().is_some_and(|from| names.contains(from)))
    {
        names.insert(assignments.swap_remove(found).0);
    }
    names
}

/// `a.b` for an expression such as `a['b'][1:] | list`.
fn path_of(expression: &Value) -> Option<String> {
    let kind = expression["expr"].as_str()?;
    let fields = node(expression, kind)?;
    let key = match kind {
        "Var" => return fields["id"].as_str().map(str::to_owned),
        "Filter" | "Test" | "Slice" => return path_of(&fields["expr"]),
        "GetAttr" => &fields["name"],
        "GetItem" => &node(&fields["subscript_expr"], "Const")?["value"],
        _ => return None,
    };
    Some(format!("{}.{}", path_of(&fields["expr"])?, key.as_str()?))
}

/// The fields of a statement or an expression, if it is of this kind.
fn node<'a>(value: &'a Value, kind: &str) -> Option<&'a Value> {
    (value["stmt"] == kind || value["expr"] == kind).then(|| &value["inner"][0])
}

/// Every node of a kind, at any depth.
fn nodes<'a>(tree: &'a Value, kind: &str) -> Vec<&'a Value> {
    let mut found = Vec::new();
    let mut pending = vec![tree];
    while let Some(value) = pending.pop() {
        found.extend(node(value, kind));
        match value {
            Value::Array(items) => pending.extend(items),
            Value::Object(fields) => pending.extend(fields.values()),
            _ => {}
        }
    }
    found
}
