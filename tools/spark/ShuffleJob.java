import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.spark.Success$;
import org.apache.spark.TaskFailedReason;
import org.apache.spark.api.java.JavaSparkContext;
import org.apache.spark.scheduler.SparkListener;
import org.apache.spark.scheduler.SparkListenerTaskEnd;
import scala.Tuple2;

/** Sums the numbers under 8,000 through a shuffle, slowly enough for an executor to leave meanwhile. */
public class ShuffleJob {
  private static final int MAPS = 8;
  private static final int REDUCES = 24;

  public static void main(String[] arguments) {
    JavaSparkContext spark = new JavaSparkContext();
    AtomicInteger maps = new AtomicInteger();
    AtomicInteger failures = new AtomicInteger();
    spark.sc().addSparkListener(new SparkListener() {
      @Override
      public void onTaskEnd(SparkListenerTaskEnd end) {
        if (end.reason() == Success$.MODULE$) {
          maps.addAndGet(end.taskType().equals("ShuffleMapTask") ? 1 : 0);
          System.out.println("Finished " + end.taskType() + " on executor " + end.taskInfo().executorId());
        } else if (((TaskFailedReason) end.reason()).countTowardsTaskFailures()) {
          failures.incrementAndGet();
        }
      }
    });
    List<Long> numbers = new ArrayList<>();
    for (long number = 0; number < 8000; number++) {
      numbers.add(number);
    }
    long sum = spark.parallelize(numbers, MAPS)
        .mapToPair(number -> {
          Thread.sleep(3);
          return new Tuple2<>(number % REDUCES, number);
        })
        .reduceByKey(Long::sum, REDUCES)
        .map(pair -> {
          Thread.sleep(2000);
          return pair._2();
        })
        .reduce(Long::sum);
    spark.stop();
    System.out.printf("Sum %d, failed tasks %d, maps run again %d%n", sum, failures.get(), maps.get() - MAPS);
  }
}
