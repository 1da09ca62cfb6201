//! Sells a book, then works under a lock.
//!
//!     cargo run --example rust [STEPS]

use std::{env, error::Error, time::Duration};

use lockusher::client::{Client, Lease};

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let step_count: u32 = env::args().nth(1).map_or(Ok(3), |text| text.parse())?;
    let client = Client::from_env()?;
    println!("sold a book, {} left", client.decr_stock("book", 1).await?.remaining());

    // Losing the lease cancels the work.
    let work = async |lease: Lease| {
        for step in 1..=step_count {
            println!("step {step} with token {}", lease.fencing_token());
            tokio::time::sleep(Duration::from_millis(100)).await; // Your work. Send the token with each write.
        }
    };
    Ok(client.with_lock("report", work).await?)
}
