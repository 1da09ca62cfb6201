//! Raw results, stored as one file per case so that a report can combine separate runs.

use std::{
    collections::HashMap,
    fs,
    path::{Path, PathBuf},
    process::Command,
    time::SystemTime,
};

use anyhow::{Context, Result};
use lockusher::cli::bench::report::Report;
use serde::{Deserialize, Serialize};

use crate::{
    measurements::{Measurement, Summary},
    options::Options,
    sidecar::{Sidecar, get_peak_memory_mb},
};

/// Prints the versions of the servers and of Curator, as the environment variables select them.
const PRINT_VERSIONS: &str = r#"
print_package() { dpkg-query -Wf '${source:Package} ${source:Upstream-Version}\n' "$1"; }
IFS=:
if [ "$ZOOKEEPER_HOME" ]; then ls "$ZOOKEEPER_HOME" "$ZOOKEEPER_HOME/lib" | grep -m1 '^zookeeper-[0-9].*jar$'
else print_package libzookeeper-java; fi
if [ "$CURATOR_CLASS_PATH" ]; then ls $CURATOR_CLASS_PATH | grep -o 'curator-recipes[^/]*jar$'
else print_package libcurator-recipes-java; fi
"${REDIS_SERVER:-redis-server}" --version | cut -d' ' -f1-3
etcd --version | head -n1
"#;

/// One round of one case.
#[derive(Default, Serialize, Deserialize)]
pub struct Sample {
    pub report: Option<Report>,
    /// The peak resident memory of the largest sidecar.
    pub resident_mb: Option<f64>,
    #[serde(rename = "figures")]
    pub measurements: Vec<Measurement>,
}

impl Sample {
    pub fn of_sidecars(report: Report, sidecars: &[Sidecar]) -> Result<Self> {
        Ok(Self { resident_mb: Some(get_peak_memory_mb(sidecars)?), ..report.into() })
    }
}

impl From<Report> for Sample {
    fn from(report: Report) -> Self {
        Self { report: Some(report), ..Self::default() }
    }
}

impl From<Vec<Measurement>> for Sample {
    fn from(measurements: Vec<Measurement>) -> Self {
        Self { measurements, ..Self::default() }
    }
}

/// All rounds of one case.
#[derive(Serialize, Deserialize)]
pub struct CaseResult {
    /// The name of the measured system.
    pub label: String,
    pub run: Run,
    pub samples: Vec<Sample>,
}

impl CaseResult {
    pub fn reports(&self) -> impl Iterator<Item = &Report> {
        self.samples.iter().filter_map(|sample| sample.report.as_ref())
    }

    pub fn summarize(&self, get_value: impl Fn(&Report) -> f64) -> Option<Summary> {
        Summary::of(self.reports().map(get_value))
    }

    pub fn measurements(&self) -> impl Iterator<Item = &Measurement> {
        self.samples.iter().flat_map(|sample| &sample.measurements)
    }

    pub fn summarize_measurement(&self, name: &str) -> Option<Summary> {
        Summary::of(self.measurements().filter(|other| other.name == name).map(|other| other.value))
    }

    pub fn resident_mb(&self) -> Option<Summary> {
        Summary::of(self.samples.iter().filter_map(|sample| sample.resident_mb))
    }
}

/// The time, commit, machine and server versions of a benchmark run.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Run {
    pub started: String,
    pub commit: String,
    pub machine: String,
    pub versions: String,
}

impl Run {
    pub fn describe(options: &Options) -> Result<Self> {
        let shell = |script: &str| {
            let output =
                Command::new("sh").args(["-c", script]).current_dir(env!("CARGO_MANIFEST_DIR")).output()?;
            anyhow::Ok(
                String::from_utf8_lossy(&output.stdout).lines().map(str::trim).collect::<Vec<_>>().join(", "),
            )
        };
        let build = if cfg!(debug_assertions) { ", DEBUG BUILD" } else { "" };
        let binaries = [("sidecar", &options.sidecar), ("baseline", &options.baseline)];
        let binaries =
            binaries.iter().filter_map(|(name, path)| Some(format!(", {name} {}", path.as_ref()?.display())));
        Ok(Self {
            started: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
            commit: shell("git describe --always --dirty")? + build + &binaries.collect::<String>(),
            machine: shell("echo $(nproc) cores; sed -n '/^model name/ { s/.*://p; q }' /proc/cpuinfo")?,
            versions: shell(PRINT_VERSIONS)?,
        })
    }
}

pub struct Results {
    directory: PathBuf,
    pub records: HashMap<String, CaseResult>,
}

impl Results {
    /// Loads the stored results of `cases`.
    pub fn load(output_directory: &Path, cases: impl Iterator<Item = String>) -> Result<Self> {
        let mut results = Self { directory: output_directory.join("raw"), records: HashMap::new() };
        fs::create_dir_all(&results.directory)?;
        for case in cases {
            let file = results.get_path(&case);
            if file.exists() {
                let record = serde_json::from_slice(&fs::read(&file)?);
                results
                    .records
                    .insert(case, record.with_context(|| format!("can't read {}", file.display()))?);
            }
        }
        Ok(results)
    }

    /// Stores one round. The first round of a run replaces the results of earlier runs.
    pub fn add(&mut self, case: &str, label: String, run: &Run, sample: Sample) -> Result<()> {
        let earlier = self.records.remove(case).filter(|record| record.run == *run);
        let mut record = earlier.unwrap_or(CaseResult { label, run: run.clone(), samples: Vec::new() });
        record.samples.push(sample);
        fs::write(self.get_path(case), serde_json::to_vec_pretty(&record)?)?;
        self.records.insert(case.into(), record);
        Ok(())
    }

    /// Removes a failed case, so that no report shows its earlier results.
    pub fn remove(&mut self, case: &str) -> Result<()> {
        if self.records.remove(case).is_some() {
            fs::remove_file(self.get_path(case))?;
        }
        Ok(())
    }

    fn get_path(&self, case: &str) -> PathBuf {
        self.directory.join(format!("{}.json", case.replace('/', ".")))
    }
}
