//! OpenTofu, with its providers from a local folder and AWS at moto.

use std::path::Path;
use std::process::Command;

use tempfile::TempDir;

use super::aws::REGION;
use super::moto::Moto;
use super::process::{NOWHERE, command};
use super::{Run, Value};

pub const MODULES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/deploy/terraform");

pub struct Tofu {
    aws_url: String,
    folder: TempDir,
}

impl Tofu {
    pub fn offline() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let providers = std::env::var("TOFU_PROVIDERS").expect("TOFU_PROVIDERS: use tests/run");
        // OpenTofu looks under its own registry's name, and follows links to files only.
        command("cp").args(["-rs", &providers]).arg(folder.path().join("registry.opentofu.org")).run().ok();
        Self { aws_url: NOWHERE.to_owned(), folder }
    }

    pub fn against(moto: &Moto) -> Self {
        Self { aws_url: moto.url.clone(), ..Self::offline() }
    }

    /// Lets `tofu init` and `tofu apply` run in this command as the manual prints them.
    pub fn prepare<'a>(&self, command: &'a mut Command) -> &'a mut Command {
        command.env("TF_CLI_ARGS", "-no-color").env("TF_INPUT", "false");
        command.env("TF_CLI_ARGS_init", format!("-plugin-dir={}", self.folder.path().display()));
        command.envs(["TF_CLI_ARGS_apply", "TF_CLI_ARGS_destroy"].map(|name| (name, "-auto-approve")));
        command.env("AWS_ENDPOINT_URL", &self.aws_url).env("AWS_EC2_METADATA_DISABLED", "true");
        command.envs([("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test"), ("AWS_REGION", REGION)])
    }

    pub fn command(&self, folder: &Path, line: &str) -> Command {
        let mut tofu = command("tofu");
        self.prepare(&mut tofu).env("HOME", self.folder.path()).current_dir(folder).words(line);
        tofu
    }

    #[track_caller]
    pub fn run(&self, folder: &Path, line: &str) -> String {
        self.command(folder, line).run().ok()
    }

    pub fn output(&self, folder: &Path, name: &str) -> Value {
        serde_json::from_str(&self.run(folder, &format!("output -json {name}"))).unwrap()
    }

    /// Makes a VPC with control-plane instances at 10.0.1.10 and 10.0.2.10, and returns the ID of an AMI.
    pub fn make_control_plane(&self, folder: &Path) -> String {
        super::write(folder.join("main.tf"), super::read(format!("{MODULES}/aws/tests/control-plane/main.tf")));
        self.run(folder, "init");
        self.run(folder, "apply");
        super::text(&self.output(folder, "node_image")).to_owned()
    }
}
