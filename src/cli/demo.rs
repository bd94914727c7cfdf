//! `demo`: the real server and the real client, on a throwaway PKI.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::{Args, FromArgMatches, Parser};
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyUsagePurpose};
use time::{Duration, OffsetDateTime};

use super::output::say;
use super::signals::stop_signal;
use super::{nodes, status, why};
use crate::client::files::{CLIENT_PAIR, under};
use crate::client::{self, keys};
use crate::config::Origin;
use crate::outbound::retry::Failure;
use crate::pki::{self, random};
use crate::server::Server;
use crate::system::files::{self, PRIVATE, PUBLIC};
use crate::telemetry::logging;
use crate::text::shell_word;

/// Marks a folder as ours to overwrite, and is locked while a demo runs in it.
const MARKER: &str = ".demo";
const NODE: &str = "demo-node";

const CONFIG: &str = "\
apiVersion: nodeauthorizer.dev/v1
kind: Config
cluster: {name: demo, apiServer: \"https://api.demo.invalid\", caFile: ca.crt}
listen: 127.0.0.1:0
metricsListen: 127.0.0.1:0
tls: {certFile: tls.crt, keyFile: tls.key}
signer:
  local: {certFile: ca.crt, keyFile: ca.key}
standalone: {ledgerFile: ledger.redb}
authorizers:
  alwaysallow: {}
rules:
- name: anyone-on-this-host
  authorizer: alwaysallow
  sourceAddress: 127.0.0.0/8
";

#[derive(clap::Args)]
pub struct Options {
    /// Where the throwaway keys and the ledger go
    #[arg(long, value_name = "DIR", default_value = "certs-dev")]
    dir: PathBuf,

    /// Keep the server up afterwards, and print a curl command for it
    #[arg(long)]
    keep: bool,
}

pub async fn run(Options { dir, keep }: Options) -> Result<()> {
    let _lock = take_folder(&dir).with_context(|| format!("cannot use {}", dir.display()))?;
    make_pki(&dir)?;
    files::write(&dir.join("config.yaml"), CONFIG, PUBLIC)?;
    say(format_args!("1. Made a throwaway CA and a config in {}.", dir.display()));

    let log = dir.join("server.log");
    logging::Options::start_in(log.clone())?;
    let server = Server::prepare(Origin::File(dir.join("config.yaml")), None, None).await?;
    let url = format!("https://{}", server.address()?);
    say(format_args!("2. Started the server at {url}. Its audit log is {}.", log.display()));
    say("   It uses the alwaysallow authorizer, which checks no identity: that is for trials only.");

    let stop = stop_signal()?;
    let mut outcome = Ok(());
    let steps = async {
        outcome = show(&dir, &url, keep).await;
        if keep && outcome.is_ok() {
            stop.await;
        }
    };
    server.run(steps).await?;
    outcome
}

async fn show(dir: &Path, url: &str, keep: bool) -> Result<()> {
    let node = join_options(dir, url, "node")?;
    let rival = join_options(dir, url, "rival")?;
    tokio::task::spawn_blocking(move || join_two_nodes(&node, &rival)).await??;

    say("\n5. The admin's commands reach the running server through its socket.");
    status::run(admin_command(dir, "status")?).await?;
    say("\n6. A revoked node cannot join again, even with its own secret.");
    nodes::run(admin_command(dir, &format!("nodes revoke {NODE} --reason stolen"))?).await?;
    let again = client::Options { force: true, ..join_options(dir, url, "node")? };
    say(format_args!(
        "\n7. It tried, and was denied:\n   {}",
        tokio::task::spawn_blocking(move || denial(&again)).await??
    ));
    why::run(admin_command(dir, &format!("why {NODE}"))?).await?;
    if keep {
        say(format_args!(
            "\nThe server stays up until Ctrl-C. Join another node with:\n\n{}\n",
            curl_command(dir, url)?
        ));
    }
    Ok(())
}

fn join_options(dir: &Path, url: &str, machine: &str) -> Result<client::Options> {
    let flags = ["node-join", "--server", url, "--authorizer", "alwaysallow", "--node-name", NODE, "--timeout", "20s"];
    let paths = ["--ca-file".into(), dir.join("ca.crt"), "--root".into(), dir.join(machine)];
    Ok(client::Options::try_parse_from(flags.map(PathBuf::from).into_iter().chain(paths))?)
}

/// Shows a command as the admin would type it, and returns its options.
fn admin_command<T: Args + FromArgMatches>(dir: &Path, line: &str) -> Result<T> {
    let config = dir.join("config.yaml");
    say(format_args!("\n$ node-authorizer {line} --config {}", shell_word(&config.to_string_lossy())));
    let words = line.split(' ').map(PathBuf::from).chain(["--config".into(), std::path::absolute(config)?]);
    Ok(T::from_arg_matches(&T::augment_args(clap::Command::new("demo")).try_get_matches_from(words)?)?)
}

fn join_two_nodes(node: &client::Options, rival: &client::Options) -> Result<()> {
    say(format_args!("3. Ran node-join: {}.", client::run(node)?));
    let path = under(&node.root, CLIENT_PAIR);
    let chain = pki::read_certificates(&path)?;
    let certificate = pki::parse(chain.first().context("no certificate was installed")?)?;
    let (from, until) = pki::validity(&certificate);
    say(format_args!("   File:     {}", path.display()));
    say(format_args!("   Subject:  {}\n   Issuer:   {}", certificate.subject(), certificate.issuer()));
    say(format_args!("   Valid:    {from} to {until}"));
    say(format_args!("4. A second machine asked for the same name, and was denied:\n   {}", denial(rival)?));
    Ok(())
}

/// Runs a join that must be denied, and returns the reason.
fn denial(options: &client::Options) -> Result<String> {
    match client::run(options) {
        Err(Failure::Denied { message, .. }) => Ok(message),
        other => bail!("the join should have been denied, but: {other:?}"),
    }
}

fn curl_command(dir: &Path, url: &str) -> Result<String> {
    let key = pki::new_key()?;
    let request = serde_json::json!({
        "authorizer": "alwaysallow",
        "nodeName": "curl-node",
        "joinSecret": hex::encode(random::<16>()?),
        "clientCsr": keys::csr(&key, None, &[])?,
    });
    files::write(&dir.join("curl-node.key"), &key.serialize_pem(), PRIVATE)?;
    files::write(&dir.join("curl-node.json"), &format!("{request:#}\n"), PRIVATE)?;
    let dir = std::path::absolute(dir)?.display().to_string().replace('\'', r"'\''");
    Ok(format!("curl --noproxy '*' --cacert '{dir}/ca.crt' --data-binary '@{dir}/curl-node.json' {url}/v1/join"))
}

/// Clears what an earlier demo left. A folder with anything else in it might hold a real CA, and is refused.
fn take_folder(dir: &Path) -> Result<File> {
    fs::create_dir_all(dir)?;
    let is_empty = fs::read_dir(dir)?.all(|entry| entry.is_ok_and(|entry| entry.file_name() == ".gitignore"));
    ensure!(is_empty || dir.join(MARKER).exists(), "it holds files that no demo made; name an empty folder with --dir");
    let marker = File::create(dir.join(MARKER))?;
    marker.try_lock().map_err(|_| anyhow!("another demo is running in it"))?;
    for path in
        ["ledger.redb", "server.log", "node", "rival"].map(|name| dir.join(name)).iter().filter(|path| path.exists())
    {
        if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }?;
    }
    Ok(marker)
}

fn make_pki(dir: &Path) -> Result<()> {
    let params = |common_name: &str, hosts: &[&str]| -> Result<CertificateParams> {
        let mut params = CertificateParams::new(hosts.iter().map(ToString::to_string).collect::<Vec<_>>())?;
        params.distinguished_name.push(DnType::CommonName, common_name);
        params.not_before = OffsetDateTime::now_utc() - Duration::HOUR;
        params.not_after = params.not_before + Duration::days(90);
        Ok(params)
    };
    let mut ca = params("node-authorizer demo CA", &[])?;
    ca.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    ca.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    let ca = CertifiedIssuer::self_signed(ca, pki::new_key()?)?;
    let key = pki::new_key()?;
    let serving = params("node-authorizer", &["localhost", "127.0.0.1"])?.signed_by(&key, &ca)?;
    files::write(&dir.join("ca.crt"), &ca.pem(), PUBLIC)?;
    files::write(&dir.join("ca.key"), &ca.key().serialize_pem(), PRIVATE)?;
    files::write(&dir.join("tls.crt"), &serving.pem(), PUBLIC)?;
    files::write(&dir.join("tls.key"), &key.serialize_pem(), PRIVATE)
}
