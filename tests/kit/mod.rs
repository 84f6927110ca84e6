//! The test kit.

/// Runs each test on what `$real` gives, with that flavor of runtime, and on what `$in_memory` gives.
macro_rules! on_both_servers {
    ($flavor:literal, $real:expr, $in_memory:expr; $($test:ident)*) => {
        mod on_a_real_server {
            use super::*;
            $(
                #[tokio::test(flavor = $flavor)]
                async fn $test() -> Result<()> {
                    super::$test($real().await?).await
                }
            )*
        }

        mod in_memory {
            use super::*;
            $(
                #[tokio::test(start_paused = true)]
                async fn $test() -> Result<()> {
                    super::$test($in_memory().await?).await
                }
            )*
        }
    };
}

mod both_servers;
mod deployments;
mod explore;
mod in_memory;
mod likeness;
mod processes;
