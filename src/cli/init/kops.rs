//! What puts the server in front of kops-controller: the additions to the cluster's spec, and the steps to apply them.

use anyhow::{Result, ensure};

use super::bundled::webhook_kubeconfig;
use super::folder::{File, KOPS_SPEC_FILE, KOPS_WEBHOOK_FILE};
use super::questions::Questions;
use super::yaml::{indent, yaml_text};
use crate::text::{quoted, shell_word};

/// kops mounts this folder, and its CA's certificate, in the API server's pod.
const API_SERVER_FOLDER: &str = "/srv/kubernetes/kube-apiserver";
const CA_FILE: &str = "/srv/kubernetes/ca.crt";

pub struct Kops {
    pub cluster_name: String,
    /// The state store's URL.
    pub state: String,
}

impl Kops {
    /// `None` if it is not given and cannot be asked for.
    pub fn state_store(given: Option<&str>, questions: &mut Questions) -> Result<Option<String>> {
        let question = "The cluster's state store, such as s3://my-kops-state";
        given.map_or_else(|| questions.require("--kops-state", question, None, bucket), |url| bucket(url).map(Some))
    }

    /// The name that nodeup expects in the certificate. No field of the spec changes it.
    pub fn server_name(&self) -> String {
        format!("kops-controller.internal.{}", self.cluster_name.to_ascii_lowercase())
    }

    /// The addon is under the cluster's `addons/`, which the control plane may read and `kops delete` removes.
    fn addon_url(&self) -> String {
        format!("{}/{}/addons/node-authorizer/addon.yaml", self.state, self.cluster_name)
    }

    pub fn spec(&self) -> File {
        let text = format!(
            "# Add these entries to the cluster's spec, with `kops edit cluster`. Keep the hooks and addons that it has.
spec:
  hooks:
  - name: node-authorizer-redirect.service
    roles: [ControlPlane, APIServer]
    useRawManifest: true
    manifest: |
{unit}
  # kops takes a plain manifest here from version 1.36. With an earlier one, leave this out.
  addons:
  - manifest: {addon}
",
            unit = indent(include_str!("../../../deploy/kops/node-authorizer-redirect.service"), 6),
            addon = yaml_text(&self.addon_url()),
        );
        File::new(KOPS_SPEC_FILE, "For the cluster's spec: the hook that redirects port 3988, and the addon", text)
    }

    pub fn webhook(&self) -> File {
        let connection = webhook_kubeconfig(&self.server_name(), &format!("certificate-authority: {CA_FILE}"));
        let text = format!(
            "# Add these to the cluster's spec to enforce revocations. Read step 7 of docs/start/kops.md first.
spec:
  kubeAPIServer:
    authorizationMode: Webhook,Node,RBAC
    authorizationWebhookConfigFile: {API_SERVER_FOLDER}/node-authorizer.conf
    authorizationWebhookCacheUnauthorizedTtl: 2s
  fileAssets:
  - name: node-authorizer-webhook
    path: {API_SERVER_FOLDER}/node-authorizer.conf
    roles: [ControlPlane, APIServer]
    content: |
{}
",
            indent(&connection, 6)
        );
        File::new(KOPS_WEBHOOK_FILE, "Optional: the authorization webhook, for the same spec", text)
    }

    /// `render` is the `helm` command that prints the manifests, and `path` spells a file of the folder for a shell.
    pub fn commands(&self, render: &str, is_running: bool, path: impl Fn(&str) -> String) -> Vec<String> {
        let addon = path("addon.yaml");
        let name = shell_word(&self.cluster_name);
        let copy = if self.state.starts_with("s3://") { "aws s3 cp" } else { "gcloud storage cp" };
        let kops = |command: &str| format!("kops {command} {name} --state {}", self.state);
        let render = format!("{render} --include-crds >{addon}");
        let copy = format!("{copy} {addon} {}", self.addon_url());
        let edit = format!("{}   # add the entries of {}", kops("edit cluster"), path(KOPS_SPEC_FILE));
        let update = format!("{} --yes", kops("update cluster"));
        if !is_running {
            // kubectl would act on whichever other cluster is current.
            return vec![render, copy, edit, update];
        }
        vec![
            render,
            format!("kubectl apply --server-side --force-conflicts --field-manager kops --filename {addon}"),
            "kubectl --namespace kube-system rollout status daemonset/node-authorizer".to_owned(),
            copy,
            edit,
            update,
            format!("{} --instance-group-roles control-plane,apiserver --yes", kops("rolling-update cluster")),
            "node-authorizer nodes adopt --all".to_owned(),
        ]
    }
}

fn bucket(text: &str) -> Result<String> {
    let path = text.strip_prefix("s3://").or_else(|| text.strip_prefix("gs://")).unwrap_or_default();
    let is_plain = path.starts_with(|c: char| c.is_ascii_alphanumeric())
        && path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/._-".contains(&byte));
    ensure!(is_plain, "--kops-state: {} is not a bucket's URL, such as s3://NAME or gs://NAME", quoted(text));
    Ok(text.trim_end_matches('/').to_owned())
}
