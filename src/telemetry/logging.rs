//! The log's flags, its two formats, and its optional file.

use std::fs::{File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::log_writer::LogWriter;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

#[derive(clap::Args)]
pub struct Options {
    /// warn, info or debug; audit lines are written at every level
    #[arg(long, value_name = "LEVEL", default_value = "info")]
    log_level: LevelFilter,

    /// How each line is written
    #[arg(long, value_enum, value_name = "FORMAT", default_value = "json")]
    log_format: Format,

    /// Also log to this file, which is moved to FILE.1 when it is full
    #[arg(long, value_name = "FILE")]
    log_file: Option<PathBuf>,

    /// The size at which the file is full
    #[arg(long, value_name = "KIB", default_value_t = 10_240, value_parser = clap::value_parser!(u32).range(1..))]
    log_file_size: u32,
}

impl Options {
    /// Starts the log in this file only, with the default settings.
    pub fn start_in(path: PathBuf) -> Result<()> {
        Self { log_level: LevelFilter::INFO, log_format: Format::Json, log_file: Some(path), log_file_size: 10_240 }
            .start(false)
    }

    /// In either format a value is quoted and escaped, so a caller's text cannot forge a line.
    pub fn start(self, to_stderr: bool) -> Result<()> {
        let file =
            self.log_file.map(|path| BoundedFile::open(path, u64::from(self.log_file_size) << 10)).transpose()?;
        let writers = to_stderr.then(|| LogWriter::start(io::stderr())).into_iter().chain(file.map(LogWriter::start));
        let writers: Vec<Arc<LogWriter>> = writers.collect::<io::Result<_>>().context("cannot start the log")?;
        let layer = |writer: Arc<LogWriter>| {
            let layer =
                tracing_subscriber::fmt::layer().with_ansi(false).log_internal_errors(false).with_writer(writer);
            match self.log_format {
                Format::Json => layer.json().flatten_event(true).with_current_span(false).with_span_list(false).boxed(),
                Format::Text => layer.boxed(),
            }
        };
        // Libraries stay silent at every level: they log requests and bodies, and we report their errors ourselves.
        let targets =
            Targets::new().with_target("audit", LevelFilter::INFO).with_target("node_authorizer", self.log_level);
        tracing_subscriber::registry()
            .with(writers.into_iter().map(layer).collect::<Vec<_>>())
            .with(targets)
            .try_init()
            .context("cannot start the log")
    }
}

/// A log file that is rotated, so that there are at most two files of `limit` bytes. It is rotated only between lines.
struct BoundedFile {
    path: PathBuf,
    file: File,
    length: u64,
    limit: u64,
    is_mid_line: bool,
}

impl BoundedFile {
    fn open(path: PathBuf, limit: u64) -> Result<Self> {
        let open = || -> io::Result<(u64, File)> {
            let mut file = OpenOptions::new().create(true).append(true).mode(0o600).open(&path)?;
            let length = file.metadata()?.len();
            // An earlier run may have ended in the middle of a line. If the disk is still full, the server starts anyway.
            let mut last = [b'\n'];
            if length > 0
                && File::open(&path).and_then(|it| it.read_at(&mut last, length - 1)).is_ok()
                && last != *b"\n"
            {
                let _ = file.write_all(b"\n");
            }
            Ok((length, file))
        };
        let (length, file) = open().with_context(|| format!("cannot write the log {}", path.display()))?;
        Ok(Self { path, file, length, limit, is_mid_line: false })
    }
}

impl Write for BoundedFile {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if !self.is_mid_line && self.length > 0 && self.length + line.len() as u64 > self.limit {
            // A file that is mounted by itself cannot be renamed, and starts again instead.
            if std::fs::rename(&self.path, self.path.with_added_extension("1")).is_err() {
                self.file.set_len(0)?;
            }
            *self = Self::open(self.path.clone(), self.limit).map_err(io::Error::other)?;
        }
        let count = self.file.write(line)?;
        self.length += count as u64;
        self.is_mid_line = count < line.len();
        Ok(count)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
