// Java client for examples/timing.

import io.grpc.ManagedChannelBuilder;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Locale;
import java.util.UUID;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;
import lockusher.v1.*;

public class Timing {
  static String measure(Runnable call, int callers, double seconds) throws Exception {
    long start = System.nanoTime();
    Callable<List<Long>> repeat = () -> {
      var latencies = new ArrayList<Long>();
      do {
        long sent = System.nanoTime();
        call.run();
        latencies.add(System.nanoTime() - sent);
      } while (System.nanoTime() - start < seconds * 1e9);
      return latencies;
    };
    var pool = Executors.newFixedThreadPool(callers);
    var results = pool.invokeAll(Collections.nCopies(callers, repeat));
    double elapsed = (System.nanoTime() - start) / 1e9;
    pool.shutdown();
    var times = new ArrayList<Long>();
    for (var latencies : results) times.addAll(latencies.get());
    Collections.sort(times);
    int count = times.size();
    return String.format(
        Locale.ROOT, "%.0f %.2f %.2f", count / elapsed, times.get(count / 2) / 1e6, times.get(count * 99 / 100) / 1e6);
  }

  static void report(String name, double seconds, Runnable call) throws Exception {
    measure(call, 100, 3 * seconds); // Warms up the JIT compiler.
    for (int callers : List.of(1, 100)) {
      System.out.println("java " + name + " " + callers + " " + measure(call, callers, seconds));
    }
  }

  public static void main(String[] args) throws Exception {
    double seconds = Double.parseDouble(args[0]);
    var channel = ManagedChannelBuilder.forTarget(System.getenv("LOCKUSHER_ADDRESS")).usePlaintext().build();
    var locks = LockServiceGrpc.newBlockingStub(channel);
    var stock = StockServiceGrpc.newBlockingStub(channel);
    report("sale", seconds, () -> {
      var sale = DecrStockRequest.newBuilder().setStockId("timing").setQuantity(1);
      stock.decrStock(sale.setRequestId(UUID.randomUUID().toString()).build());
    });
    report("lock", seconds, () -> {
      var lease = locks.acquire(AcquireRequest.newBuilder().setName("timing").build()).getLease();
      locks.release(ReleaseRequest.newBuilder().setLeaseId(lease.getLeaseId()).build());
    });
  }
}
