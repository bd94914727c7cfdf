//! What a new machine runs: one command that downloads `node-join`, and one that installs it.

use super::flag_values::Download;
use super::plan::Plan;
use super::yaml::indent;
use crate::client::files::BIN_DIR;
use crate::text::shell_word;
use crate::wire::DOWNLOAD_PATH;

pub const CA_FILE: &str = "/etc/node-authorizer/ca.crt";

/// For a host whose `/usr` is read-only, such as Flatcar.
const SECOND_BIN_DIR: &str = "/opt/bin";

pub fn cloud_config(plan: &Plan) -> String {
    let install = format!("{} {}", node_join(plan, "install"), kubelet_flags(plan).join(" "));
    format!(
        "#cloud-config\nwrite_files:\n- path: {CA_FILE}\n  content: |\n{}\nruncmd:\n{}\n",
        indent(&plan.ca_pem, 4),
        yaml_commands(download(plan).into_iter().chain([install]))
    )
}

/// Formats shell commands as a YAML list. Each is a block scalar, in which no character needs an escape.
pub fn yaml_commands(commands: impl IntoIterator<Item = String>) -> String {
    commands
        .into_iter()
        .map(|command| format!("- |-\n{}", indent(command.trim_end(), 2)))
        .collect::<Vec<_>>()
        .join("\n")
}

/// The command that downloads `node-join`. It retries until it succeeds, since the server may be starting or busy, and
/// does so in a shell loop, which works with every version of curl.
pub fn download(plan: &Plan) -> Option<String> {
    let Download { client_url, checksums, client_preinstalled } = &plan.download;
    let program = program(plan);
    let curl =
        format!("curl --fail --silent --show-error --compressed --max-time 300 --create-dirs --output {program}");
    let attempt = match client_url {
        _ if *client_preinstalled => return None,
        None => format!(
            "{curl} \\\n  --noproxy '*' --cacert {CA_FILE} \"{}{DOWNLOAD_PATH}/$(uname -m)\"",
            plan.server_url()
        ),
        Some(url) => format!(
            "{curl} \\\n  --location \"{}\" &&\n  {{ sha256sum <{program} | grep -qE '^({}) ' ||\n    \
             {{ rm -f {program}; echo 'node-join has the wrong SHA-256' >&2; false; }}; }}",
            url.replace("{arch}", "$(uname -m)"),
            checksums.join("|")
        ),
    };
    Some(format!(
        "bin={BIN_DIR}; mkdir -p $bin 2>/dev/null; [ -w $bin ] || bin={SECOND_BIN_DIR}\n\
         until {attempt}\ndo echo \"Cannot download {program} for $(uname -m); trying again\" >&2; sleep 5; done; chmod 755 {program}"
    ))
}

/// `node-join` with an action, and the flags that every run needs.
pub fn node_join(plan: &Plan, action: &str) -> String {
    let mut flags = vec![format!("--authorizer {}", plan.authorizer)];
    flags.extend(plan.additions().node_join_flags);
    flags.extend(plan.proof_command.iter().map(|command| format!("--proof-command {}", shell_word(command))));
    if plan.uses_kubeadm() {
        flags.push("--layout kubeadm-join --credential certificate".to_owned());
    }
    flags.extend(plan.kubelet.cgroup_driver.map(|driver| format!("--cgroup-driver {}", driver.as_str())));
    flags.extend((action == "install" && !plan.download.client_preinstalled).then(|| "--bin-dir $bin".to_owned()));
    let server = shell_word(&plan.server_url());
    format!("{} {action} --server {server} --ca-file {CA_FILE} \\\n  {}", program(plan), flags.join(" "))
}

fn kubelet_flags(plan: &Plan) -> Vec<String> {
    let flag = |argument: &crate::client::kubelet_flags::KubeletArg| match argument.to_string().as_str() {
        "--cloud-provider=external" => "--cloud-provider external".to_owned(),
        other => format!("--kubelet-arg={}", shell_word(other)),
    };
    plan.kubelet.arguments().iter().map(flag).collect()
}

/// cloud-init runs all commands in one shell, so the later ones see the folder that the download has chosen.
fn program(plan: &Plan) -> String {
    format!("{}/node-join", if plan.download.client_preinstalled { BIN_DIR } else { "$bin" })
}
