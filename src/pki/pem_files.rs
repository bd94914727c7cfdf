//! Reads certificates and keys from PEM, as OpenSSL would, and writes them.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use pem::Pem;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use x509_parser::prelude::X509Version;

use super::certificates::{Certificate, parse};
use super::signatures::provider;
use crate::system::files;

/// The public web's whole list of CAs has about 200 KiB.
const LARGEST_FILE: u64 = 4 << 20;

const EXPECTED_FORM: &str = "PEM is text with a line that starts -----BEGIN. DER needs converting, with `openssl x509 \
    -inform der -in FILE` or `openssl pkey -inform der -in FILE`, and so does UTF-16, with `iconv -f UTF-16 -t UTF-8 FILE`";

/// Every certificate in a PEM text. There must be at least one, and all must be well formed.
pub fn certificates(pem: impl AsRef<[u8]>) -> Result<Vec<Certificate>> {
    let mut found = Vec::new();
    for block in blocks(pem.as_ref())? {
        match block.tag() {
            "CERTIFICATE" | "X509 CERTIFICATE" => {
                parse(block.contents())?;
                found.push(block.into_contents().into());
            }
            // These hold certificates too, so skipping them would use only part of the file.
            "TRUSTED CERTIFICATE" => bail!("it has a TRUSTED CERTIFICATE; convert that with `openssl x509 -in FILE`"),
            "PKCS7" => bail!("it has a PKCS7 bundle; convert that with `openssl pkcs7 -print_certs -in FILE`"),
            _ => {}
        }
    }
    ensure!(!found.is_empty(), "there is no PEM certificate in it. {EXPECTED_FORM}");
    Ok(found)
}

/// The first private key in a PEM text, in PKCS#1, SEC1 or PKCS#8.
pub fn private_key(pem: impl AsRef<[u8]>) -> Result<PrivateKeyDer<'static>> {
    let key = blocks(pem.as_ref())?.into_iter().find(|block| block.tag().ends_with("PRIVATE KEY"));
    let key = key.with_context(|| format!("there is no PEM private key in it. {EXPECTED_FORM}"))?;
    let is_encrypted = key.tag().starts_with("ENCRYPTED") || key.headers().get("DEK-Info").is_some();
    ensure!(!is_encrypted, "the key is encrypted; decrypt it with `openssl pkey -in FILE`");
    PrivateKeyDer::try_from(key.into_contents()).ok().context("its private key is not in PKCS#1, SEC1 or PKCS#8")
}

pub fn read_certificates(path: &Path) -> Result<Vec<Certificate>> {
    certificates(read(path)?).with_context(|| path.display().to_string())
}

pub fn read_private_key(path: &Path) -> Result<PrivateKeyDer<'static>> {
    private_key(read(path)?).with_context(|| path.display().to_string())
}

/// Reads a certificate chain and its key, and checks that they belong together.
pub fn read_identity(cert_file: &Path, key_file: &Path) -> Result<CertifiedKey> {
    let chain = read_certificates(cert_file)?;
    let key = read_private_key(key_file)?;
    check_version(&chain).with_context(|| cert_file.display().to_string())?;
    let pair_with = |chain: &[Certificate]| CertifiedKey::from_der(chain.to_vec(), key.clone_key(), &provider());
    let why = match pair_with(&chain) {
        Ok(identity) => return Ok(identity),
        Err(_) if chain.chunks(1).any(|later| pair_with(later).is_ok()) => {
            "the key's certificate must come first in its file, and the CAs after it"
        }
        Err(rustls::Error::InconsistentKeys(_)) => "the certificate is for another key",
        Err(_) => "it must be RSA of at least 2048 bits, ECDSA P-256, P-384 or P-521, or Ed25519",
    };
    bail!("{} is not a usable key for {}: {why}", key_file.display(), cert_file.display())
}

/// Refuses a chain whose first certificate rustls would, with no word of the cause.
pub fn check_version(chain: &[Certificate]) -> Result<()> {
    ensure!(
        chain.first().is_some_and(|leaf| parse(leaf).is_ok_and(|leaf| leaf.version() == X509Version::V3)),
        "it is not X.509 version 3, as `openssl x509 -req` makes it by default; issue it again with an extension, such as \
         `-extfile <(echo basicConstraints=CA:FALSE)`"
    );
    Ok(())
}

pub fn to_pem<'a>(certificates: impl IntoIterator<Item = &'a Certificate>) -> String {
    certificates.into_iter().map(|der| pem_block("CERTIFICATE", der)).collect()
}

pub fn key_to_pem(key: &PrivateKeyDer<'_>) -> String {
    let label = match key {
        PrivateKeyDer::Pkcs1(_) => "RSA PRIVATE KEY",
        PrivateKeyDer::Sec1(_) => "EC PRIVATE KEY",
        _ => "PRIVATE KEY",
    };
    pem_block(label, key.secret_der())
}

pub fn pem_block(label: &str, der: &[u8]) -> String {
    pem::encode_config(&Pem::new(label, der), pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF))
}

fn read(path: &Path) -> Result<Vec<u8>> {
    let bytes = File::open(path).map_err(Into::into).and_then(|file| files::read_at_most(file, LARGEST_FILE));
    bytes.with_context(|| format!("cannot read {}", path.display()))
}

/// Any text may come between the blocks, and a line that starts with `#` is a comment.
/// The parser's own errors are left out, because they can quote a key.
fn blocks(text: &[u8]) -> Result<Vec<Pem>> {
    // Text has no zero byte. DER and UTF-16 do, even where `cat` has put them after a PEM file.
    ensure!(!text.contains(&0), "all or part of it is not PEM. {EXPECTED_FORM}");
    let lines = text.split_inclusive(|byte| *byte == b'\n').filter(|line| !line.trim_ascii_start().starts_with(b"#"));
    let text = &lines.collect::<Vec<_>>().concat();
    let count = |mark: &[u8]| text.windows(mark.len()).filter(|window| *window == mark).count();
    // The parser skips a block that has lost its first or last line.
    let is_whole = |blocks: &Vec<Pem>| blocks.len() == count(b"--BEGIN ") && blocks.len() == count(b"--END ");
    pem::parse_many(text).ok().filter(is_whole).context("the PEM is cut short or damaged")
}
