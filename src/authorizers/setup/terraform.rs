//! A cloud's Terraform module, and the call of it in `main.tf`.

use serde_json::{Value, json};

/// The arguments of the module's call. One that is not known becomes a variable, for which `tofu apply` asks.
#[derive(Default)]
pub struct ModuleCall {
    pub arguments: Vec<(&'static str, String)>,
    pub variables: Vec<String>,
    /// The cloud's own outputs, which the admin should check in a plan.
    pub outputs: Vec<&'static str>,
    /// What the admin must see to, for the pool to fit the rule.
    pub warnings: Vec<&'static str>,
}

impl ModuleCall {
    /// Leaves an empty value out, so that the module's default holds.
    pub fn set(&mut self, name: &'static str, value: Value) {
        if ![Value::Null, json!([]), json!({})].contains(&value) {
            self.arguments.push((name, hcl(&value)));
        }
    }

    pub fn set_or_ask(&mut self, name: &'static str, value: Option<Value>, kind: &str, description: &str) {
        self.arguments.push((name, value.as_ref().map_or_else(|| format!("var.{name}"), hcl)));
        if value.is_none() {
            let description = hcl(&json!(description));
            self.variables
                .push(format!("variable \"{name}\" {{\n  description = {description}\n  type        = {kind}\n}}\n\n"));
        }
    }
}

/// Formats a value in Terraform's syntax. `${` and `%{` are escaped, since they start a template even within quotes.
pub fn hcl(value: &Value) -> String {
    match value {
        Value::Array(items) => format!("[{}]", items.iter().map(hcl).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, field)| format!("{} = {}", hcl(&json!(key)), hcl(field)));
            format!("{{ {} }}", fields.collect::<Vec<_>>().join(", "))
        }
        other => other.to_string().replace("${", "$${").replace("%{", "%%{"),
    }
}

/// The name and the text of each of these files in a folder of the repository. With no names, they are the files of a
/// cloud's Terraform module.
macro_rules! bundled_files {
    ($folder:literal) => {
        bundled_files! { $folder:
            "main.tf", "outputs.tf", "variables.tf",
            "nodes/main.tf", "nodes/outputs.tf", "nodes/variables.tf",
            "server/main.tf", "server/outputs.tf", "server/variables.tf",
        }
    };
    ($folder:literal: $($name:literal,)*) => {
        &[$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/", $folder, "/", $name))),)*]
    };
}

pub(crate) use bundled_files;
