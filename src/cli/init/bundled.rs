//! Copies of files from the repository, so that `init`'s folder works by itself and matches this version.

use super::folder::File;
use super::yaml::yaml_text;
use crate::authorizers::setup::bundled_files;

pub fn chart() -> Vec<File> {
    let sources = bundled_files! { "charts/node-authorizer":
        "Chart.yaml", "values.yaml", "values.schema.json",
        "crds/approvallists.yaml", "crds/decisionlogs.yaml", "crds/nodehistories.yaml", "crds/nodejoins.yaml",
        "files/alerts.yaml", "files/dashboard.json",
        "templates/NOTES.txt", "templates/_helpers.tpl", "templates/admission-policy.yaml", "templates/config.yaml",
        "templates/daemonset.yaml", "templates/history-policy.yaml", "templates/monitoring.yaml", "templates/rbac.yaml",
    };
    under("chart", sources)
}

pub fn under(folder: &str, sources: &[(&str, &str)]) -> Vec<File> {
    sources.iter().map(|(name, text)| File::new(&format!("{folder}/{name}"), "", (*text).to_owned())).collect()
}

/// The kubeconfig with which an API server calls the server on its own host, whose certificate has this name. `ca`
/// is the line that gives its CAs.
pub fn webhook_kubeconfig(server_name: &str, ca: &str) -> String {
    include_str!("../../../docs/examples/webhook.conf")
        .replace("join.example", &yaml_text(server_name))
        .replace("certificate-authority: /etc/kubernetes/pki/ca.crt", ca)
}
