//! Renders a report's template, which extends `page.html`.

use minijinja::value::Serde;
use minijinja::{AutoEscape, Environment};

pub fn render(template: &'static str, context: serde_json::Value) -> String {
    let mut environment = Environment::new();
    environment.set_auto_escape_callback(|_| AutoEscape::Html);
    environment.add_template("page", include_str!("page.html")).expect("a valid template");
    environment.render_str(template, Serde(context)).expect("the template fits its context")
}
