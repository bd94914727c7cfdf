//! `init --upgrade`: replaces the copies in a folder that `init` wrote, and keeps the user's own files.

use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::{bundled, checks};
use crate::authorizers::{SETUPS, whole_catalog};
use crate::cli::output::{counted, say, warn};
use crate::config::{self, from_yaml};
use crate::system::files::{self, PUBLIC};
use crate::text::shell_word;

const VERSION: &str = env!("CARGO_PKG_VERSION");

pub fn run(folder: &Path) -> Result<()> {
    let [chart, values] = ["chart", "values.yaml"].map(|name| folder.join(name));
    ensure!(
        chart.join("Chart.yaml").is_file() && values.is_file(),
        "{} has no chart/Chart.yaml and values.yaml, so init did not write it",
        folder.display()
    );
    let text = config::read_file(&values)?;
    checks::report(config::findings(&text)).with_context(|| format!("{}; nothing was replaced", values.display()))?;

    let mut copies = bundled::chart();
    for (name, setup) in SETUPS {
        let module = whole_catalog().find(name).map(|(_, schema)| format!("modules/{}", schema.family));
        if let Some((module, cloud)) = module.filter(|module| folder.join(module).is_dir()).zip(setup.cloud) {
            copies.extend(bundled::under(&module, cloud.module_files()));
        }
    }
    let mut replaced = 0;
    for copy in &copies {
        replaced += usize::from(files::update(&folder.join(&copy.name), &copy.contents, PUBLIC)?);
    }
    let image = from_yaml::<serde_json::Value>(&text)?.get("image").cloned().unwrap_or_default();
    if image.get("digest").is_some() || image.get("tag").is_some_and(|tag| tag != VERSION) {
        warn(format_args!("values.yaml names the image's tag or digest; change that to an image of {VERSION}"));
    }

    let word = |path: &Path| shell_word(&path.to_string_lossy());
    let (chart, values) = (word(&chart), word(&values));
    say(format_args!(
        "Replaced {} with those of {VERSION}. Your own files are unchanged.\n",
        counted(replaced, "file")
    ));
    if folder.join(super::folder::KOPS_SPEC_FILE).exists() {
        say("Read CHANGELOG.md. Then render and apply the addon again, as docs/start/kops.md shows.");
        return Ok(());
    }
    say("Read CHANGELOG.md, and then run:\n");
    if folder.join("main.tf").exists() {
        say(format_args!("  tofu -chdir={0} init && tofu -chdir={0} apply", word(folder)));
    }
    say(format_args!(
        "  kubectl apply --server-side --force-conflicts --filename {chart}/crds\n  \
         helm upgrade node-authorizer {chart} --namespace kube-system --values {values}\n\n\
         Repeat every --set and --set-file that you gave at the install."
    ));
    Ok(())
}
