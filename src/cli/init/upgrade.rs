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

    let earlier = version_of(&chart)?;
    let numbers = |version: &str| version.split(['.', '-']).map_while(|it| it.parse().ok()).collect::<Vec<u32>>();
    ensure!(
        numbers(&earlier) <= numbers(VERSION),
        "its chart is of {earlier}, which is newer than this program, {VERSION}; nothing was replaced"
    );

    let mut copies = bundled::chart();
    for (name, setup) in SETUPS {
        let module = whole_catalog().find(name).map(|(_, schema)| format!("modules/{}", schema.family));
        if let Some((module, cloud)) = module.filter(|module| folder.join(module).is_dir()).zip(setup.cloud) {
            copies.extend(bundled::under(&module, cloud.module_files()));
        }
    }
    let mut replaced = 0;
    let saved = folder.join("replaced");
    for copy in &copies {
        let path = folder.join(&copy.name);
        if let Some(old) = std::fs::read(&path).ok().filter(|old| old != AsRef::<[u8]>::as_ref(&copy.contents)) {
            files::write(&saved.join(&copy.name), &old, PUBLIC)?;
        }
        replaced += usize::from(files::update(&path, &copy.contents, PUBLIC)?);
    }
    for file in std::fs::read_dir(chart.join("templates"))?.flatten().map(|entry| entry.path()) {
        if file.is_file() && !copies.iter().any(|copy| folder.join(&copy.name) == file) {
            warn(format_args!("{} is not part of {VERSION}; delete it, unless it is your own", file.display()));
        }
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
    if saved.exists() {
        say(format_args!("The earlier copies, with any edits that you made to them, are in {}.\n", word(&saved)));
    }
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

fn version_of(chart: &Path) -> Result<String> {
    let path = chart.join("Chart.yaml");
    let fields: serde_json::Value =
        from_yaml(&config::read_file(&path)?).with_context(|| path.display().to_string())?;
    Ok(fields.get("version").and_then(|version| version.as_str()).unwrap_or_default().to_owned())
}
