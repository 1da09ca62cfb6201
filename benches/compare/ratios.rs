//! Ratios between the medians of cases. Only cases of the same run are compared, because machine speed drifts.

use lockusher::cli::bench::report::format_value;

use crate::{
    plan::{Row, System},
    results::{CaseResult, Results},
    shop::REDIS_CPU_TIME,
};

fn get_rate(record: &CaseResult) -> Option<f64> {
    Some(record.summarize(|report| report.rate)?.median)
}

fn get_redis_cpu_time(record: &CaseResult) -> Option<f64> {
    Some(record.summarize_measurement(REDIS_CPU_TIME)?.median)
}

/// Compares lockusher with each other system of `row`, and each system with itself in the reference row.
pub fn format_ratio_lines(row: &Row, results: &Results) -> Vec<[String; 3]> {
    let divide = |numerator: &str, denominator: &str, get_value: fn(&CaseResult) -> Option<f64>| {
        let (numerator, denominator) = (results.records.get(numerator)?, results.records.get(denominator)?);
        let ratio = get_value(numerator)? / get_value(denominator)?;
        (numerator.run == denominator.run && ratio.is_finite()).then(|| format_value(ratio))
    };
    let (lockusher_case, mut ratios) = (row.case(System::Lockusher), Vec::new());
    for &system in &row.systems {
        let (case, [name, ..]) = (row.case(system), system.describe());
        if let Some(id) = &row.reference_id {
            ratios.push((
                format!("{name}: rate ÷ its rate in {id}"),
                divide(&case, &format!("{id}/{system}"), get_rate),
            ));
        }
        if system != System::Lockusher {
            ratios.push((format!("rate: lockusher ÷ {name}"), divide(&lockusher_case, &case, get_rate)));
        }
        if system == System::Lua {
            let ratio = divide(&lockusher_case, &case, get_redis_cpu_time);
            ratios.push((format!("{REDIS_CPU_TIME}: lockusher ÷ {name}"), ratio));
        }
    }
    let mut title = row.title.clone();
    ratios
        .into_iter()
        .filter_map(|(name, ratio)| ratio.map(|ratio| [std::mem::take(&mut title), name, ratio]))
        .collect()
}
