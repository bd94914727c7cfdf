//! `trust aws`: pins regional certificates from the page on which AWS publishes them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use reqwest::Url;
use reqwest::redirect::Policy;

use super::output::say;
use crate::authorizers::aws::certificates::Form;
use crate::authorizers::aws::schema::is_region;
use crate::cloud::http;
use crate::pki::{self, Certificate, sha256};
use crate::system::files;

const PAGE: &str = "https://docs.aws.amazon.com/AWSEC2/latest/UserGuide/regions-certs.md";
const LARGEST_PAGE: usize = 8 << 20;

#[derive(clap::Subcommand)]
pub enum Cloud {
    /// Pin the certificates that AWS signs identity documents with, and print their fingerprints
    Aws {
        /// A region to trust; repeat it, or separate several with commas
        #[arg(long = "region", value_name = "REGION", required = true, value_delimiter = ',', value_parser = region)]
        regions: Vec<String>,

        /// The folder that authorizers.aws.certificates names
        #[arg(long, value_name = "DIR")]
        into: PathBuf,

        /// AWS's certificate page, in its Markdown form
        #[arg(long, value_name = "FILE|URL", default_value = PAGE)]
        from: String,

        /// Overwrite a pinned certificate that differs
        #[arg(long)]
        replace: bool,

        /// Pin the DSA certificates instead, which the kops route needs
        #[arg(long)]
        dsa: bool,
    },
}

pub async fn run(Cloud::Aws { regions, into, from, replace, dsa }: Cloud) -> Result<()> {
    let form = if dsa { Form::Dsa } else { Form::Rsa2048 };
    let page = if from.contains("://") {
        let advice = || format!("cannot fetch {from} (save the page with a browser, and give that file as --from)");
        fetch(&from).await.with_context(advice)?
    } else {
        files::read_text(Path::new(&from))?
    };
    // Every region is checked before any is written.
    let mut pins = Vec::new();
    for region in &regions {
        let certificate = find(&page, region, form).with_context(|| from.clone())?;
        let path = form.path(&into, region);
        let is_pinned = pki::read_certificates(&path).is_ok_and(|pinned| pinned == [certificate.clone()]);
        ensure!(
            is_pinned || replace || !path.exists(),
            "{} differs from the page's certificate, {}; if that is expected, add --replace",
            path.display(),
            fingerprint(&certificate)
        );
        pins.push((region, certificate, path, is_pinned));
    }
    for (region, certificate, path, is_pinned) in pins {
        if !is_pinned {
            files::write(&path, &pki::to_pem([&certificate]), files::PUBLIC)?;
        }
        let action = if is_pinned { "unchanged" } else { "written" };
        say(format_args!("{region}  SHA-256 {}  {} ({action})", fingerprint(&certificate), path.display()));
    }
    Ok(())
}

fn region(text: &str) -> Result<String, &'static str> {
    if is_region(text) { Ok(text.to_owned()) } else { Err("a region's name looks like eu-west-1") }
}

async fn fetch(url: &str) -> Result<String> {
    let url: Url = url.parse()?;
    ensure!(http::is_trustworthy(&url), "a certificate to trust must come over https://");
    let redirects = Policy::custom(|next| {
        if next.previous().len() < 5 && next.url().scheme() == "https" { next.follow() } else { next.stop() }
    });
    let client = http::client().redirect(redirects).timeout(Duration::from_secs(30)).build()?;
    let response = client.get(url).send().await?;
    ensure!(response.status().is_success(), "HTTP {}", response.status());
    files::to_text(http::bytes(response, LARGEST_PAGE).await?)
}

/// Finds a region's certificate. The page has a heading `## Place — region` for each region, and under that a heading
/// such as `#### [ RSA-2048 ]` for each form.
fn find(page: &str, region: &str, form: Form) -> Result<Certificate> {
    let mut listed = Vec::new();
    let mut section = (None, false);
    let mut text = String::new();
    for line in page.lines().map(str::trim) {
        if let Some(heading) = line.strip_prefix("## ") {
            let mut words = heading.split(|c: char| !c.is_ascii_alphanumeric() && c != '-');
            section = (words.rfind(|word| is_region(word)), false);
            listed.extend(section.0);
        } else if line.starts_with('#') {
            section.1 = line.trim_matches(['#', '[', ']', '\\', ' ']) == form.title();
        } else if section == (Some(region), true) {
            text.extend([line, "\n"]);
        }
    }
    if listed.is_empty() {
        bail!("this is not AWS's certificate page in its Markdown form, which is {PAGE}");
    }
    ensure!(listed.contains(&region), "it has no region {region}, only {}", listed.join(", "));
    form.key_of(&text).with_context(|| format!("the {} section of {region}", form.title()))?;
    pki::certificates(&text)?.pop().ok_or_else(|| anyhow!("there is no certificate for {region}"))
}

/// Formats the fingerprint as `openssl x509 -fingerprint -sha256` prints it.
fn fingerprint(certificate: &Certificate) -> String {
    sha256(certificate).as_ref().iter().map(|byte| format!("{byte:02X}")).collect::<Vec<_>>().join(":")
}
